class RunnerError(Exception):
    """The runner's `UserError`. It needs its own, since it runs without our other packages."""
