"""Faults that the user can mend. The command line prints them without a traceback."""


class UserError(Exception):
    """Its message names the cause and, where there is one, the fix."""


class EmptyInputError(UserError):
    """A file or record with nothing in it, so passing over it loses nothing."""


class StorageError(UserError):
    """The disk or store failed. That says nothing about the file, so it must never be taken for damage."""
