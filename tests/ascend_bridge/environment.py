"""Running things in MindSpore's own environment."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import portpicker
import psutil
import pytest

from tests.commands import ROOT

ENVIRONMENT = ROOT / ".venv-mindspore"
PYTHON = ENVIRONMENT / "bin/python"
PACKAGE = next(ENVIRONMENT.glob("lib/python*/site-packages/mindspore"), None)
SCRIPTS = Path(__file__).with_name("in_mindspore")

needs_mindspore = [
    pytest.mark.mindspore,
    pytest.mark.skipif(
        PACKAGE is None, reason="needs .venv-mindspore, built from requirements-mindspore.txt"
    ),
]


def _options(cwd=None, **variables):
    variables |= {"PATH": f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return {"cwd": cwd, "env": environment, "stdout": subprocess.PIPE, "text": True}


def run(*command, stderr=subprocess.STDOUT, **settings):
    return subprocess.run(list(map(str, command)), stderr=stderr, **_options(**settings))


def succeeded(result):
    assert result.returncode == 0, result.stdout[-6000:]
    return result.stdout


def script(name, *arguments, cwd, **variables):
    """MindSpore leaves files in the working folder."""
    return succeeded(run(PYTHON, SCRIPTS / name, *arguments, cwd=cwd, **variables))


def runner(export, *arguments):
    return run(PYTHON, "-m", "runner", *arguments, "--device=CPU", cwd=export)


def printed(export, *arguments):
    """The standard output of `generate` or `score`."""
    result = run(PYTHON, "-m", "runner", *arguments, "--device=CPU", cwd=export, stderr=subprocess.PIPE)
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout


def _master():
    ports = iter(portpicker.pick_unused_port, None)
    port = next(port for port in ports if portpicker.is_port_free(port + 1))
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


def launch(export, *arguments):
    return run(export / "launch.sh", "--device=CPU", *arguments, **_master())


def launched(export, *command):
    """`launch.sh`, or a command, in a process group of its own."""
    command, options = [*(command or [export / "launch.sh"]), "--device=CPU"], _options(export, **_master())
    return started(command, stderr=subprocess.STDOUT, start_new_session=True, **options)


@contextmanager
def started(command, **options):
    """A process. What is left of it and its children at the end is killed."""
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                launcher = psutil.Process(process.pid)
                signal_each([launcher, *launcher.children(recursive=True)], signal.SIGKILL)


def signal_each(processes, number):
    assert processes
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def alive(processes):
    _, left = psutil.wait_procs(processes, timeout=5)
    return [process for process in left if process.status() != psutil.STATUS_ZOMBIE]
