"""The launcher's handling of signals on one of several hosts, with a script in place of msrun."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ascend_bridge import export
from tests.ascend_bridge.environment import alive, started
from tests.ascend_bridge.runs import plan_of

# Each job waits for the stop request. The self-check then ends; training goes on saving for good.
MSRUN = f"""#!{sys.executable}
import signal, sys, time
job = sys.argv[-1]
print(job, "started", flush=True)
signal.sigwait([signal.SIGTERM])
print(job, "was asked to stop", flush=True)
time.sleep(3600 if job == "train" else 0)
"""


def second_host(folder):
    export.write_plan(folder, plan_of(data=2))
    export.write_runner(folder, borrowed=[])
    (folder / "msrun").write_text(MSRUN)
    (folder / "msrun").chmod(0o755)
    path = os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = {"PATH": path, "CHIPS_PER_HOST": "1", "MASTER_ADDR": "127.0.0.1", "NODE_RANK": "1"}
    return started([folder / "launch.sh"], env=variables, stdout=subprocess.PIPE, text=True)


def test_a_stop_during_the_self_check_reaches_training_and_a_second_ctrl_c_does_not_wait(tmp_path):
    """The other hosts go on to train, so this one must be there to tell them."""
    with second_host(tmp_path) as launcher:
        assert launcher.stdout.readline() == "check started\n"
        launcher.send_signal(signal.SIGINT)
        lines = [launcher.stdout.readline() for _ in range(3)]
        assert lines == ["check was asked to stop\n", "train started\n", "train was asked to stop\n"]
        children = psutil.Process(launcher.pid).children(recursive=True)
        launcher.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            launcher.wait(0.5)
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait() == 130 and children and not alive(children)
