"""The manual's launches, under real Slurm and Open MPI, give the losses of one unbroken process."""

import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.commands import ROOT, command_line
from tests.launch.cluster import require, wait_until
from tests.runs import flags, losses, run_config, saved_steps

pytestmark = pytest.mark.slow
MANUAL = (ROOT / "docs/cluster.md").read_text("utf-8").replace("\\\n", "")
ENDLESS = {"train__steps": 10**6, "train__eval_every": 10**6}  # so that no machine is too fast for the test
TWO_DEVICES = {"JAX_NUM_CPU_DEVICES": "2"}


@pytest.fixture
def assert_is_unbroken(train_on, tmp_path):
    def check(run):
        config = run_config(**ENDLESS, train__checkpoint_every=10**6)
        train_on(1, config, tmp_path / "unbroken", stop_at=max(saved_steps(run)))
        np.testing.assert_allclose(losses(run), losses(tmp_path / "unbroken"), atol=1e-5, rtol=0)

    return check


def has_pending(process, number):
    pending = re.search(r"ShdPnd:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    return int(pending, 16) >> (number - 1) & 1


def test_the_slurm_job_saves_at_its_time_limit_and_goes_on(slurm, tmp_path, assert_is_unbroken):
    run, log, stop_at = tmp_path / "run", tmp_path / "log", tmp_path / "stop_at"
    train = command_line(*flags(run, **ENDLESS, parallel__data=4, parallel__optimizer_shard=True))
    script = re.search(r"#!/bin/bash\n.*?(?=```)", MANUAL, re.S)[0]
    script = re.sub(r"python main\.py.*(?= &)", f"{shlex.join(train)} --stop_at=$(cat {stop_at})", script)
    (tmp_path / "job.sh").write_text(script)
    stop_at.write_text(str(10**6))
    size = ["--nodes=2", "--ntasks-per-node=1", "--gpus-per-node=4", f"--output={log}"]
    job = slurm.output("sbatch", "--parsable", *size, tmp_path / "job.sh", **TWO_DEVICES)

    def field(name):
        return re.search(rf"\b{name}=(\S+)", slurm.output("scontrol", "show", "job", job))[1]

    def wait_while_it_lives(condition):
        wait_until(lambda: condition() or field("JobState") in ("FAILED", "COMPLETED", "TIMEOUT"))
        assert condition(), log.read_text()

    wait_while_it_lives(lambda: saved_steps(run))
    tasks = [process for process in slurm.processes() if process.cmdline()[:1] == [sys.executable]]
    for task in tasks:  # Slurm looks at the clock twice a minute, which would be thousands of steps
        task.suspend()
    slurm.output("scontrol", "update", f"JobId={job}", "TimeLimit=10")
    wait_while_it_lives(lambda: all(has_pending(task, signal.SIGUSR1) for task in tasks))
    slurm.output("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    stop_at.write_text(str(last := max(saved_steps(run)) + 30))
    for task in tasks:
        task.resume()

    wait_while_it_lives(lambda: field("JobState") == "COMPLETED")
    assert len(tasks) == 2 and field("Restarts") == "1"
    first, second = map(int, re.findall(r"saved step (\d+) of", log.read_text()))
    assert first < second == last and f"resuming from step {first}\n" in log.read_text()
    assert "4 × cpu" in log.read_text()
    assert_is_unbroken(run)


def test_under_mpirun_two_stages_train_as_one_and_save_on_a_signal(cluster, tmp_path, assert_is_unbroken):
    require("mpirun.openmpi")
    run, options = tmp_path / "run", re.search(r"^mpirun -np 16 (.*?) python", MANUAL, re.M)[1]
    plan = {"parallel__pipeline": 2, "parallel__tensor": 2, "parallel__microbatches": 2}
    train = command_line(*flags(run, **ENDLESS, **plan), "--coordinator=127.0.0.1:8476")
    line = cluster.command("mpirun.openmpi", "--oversubscribe", "-np", 2, *options.split(), *train)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(line, env=cluster.environment(**TWO_DEVICES), text=True, **pipes) as entered:
        wait_until(lambda: saved_steps(run) or entered.poll() is not None)
        for mpirun in psutil.Process(entered.pid).children() if entered.returncode is None else []:
            mpirun.send_signal(signal.SIGUSR1)
        errors = entered.communicate(timeout=900)[1]
    assert entered.returncode == 0 and "4 × cpu" in errors, errors
    assert_is_unbroken(run)


def test_from_python_the_tasks_join_and_do_without_a_cache_that_they_do_not_share(slurm, tmp_path, unbroken):
    program = f"""
import logging, os
os.environ["JAX_COMPILATION_CACHE_DIR"] = "{tmp_path}/cache-" + os.environ["SLURM_PROCID"]
logging.basicConfig(level="INFO")
import pangu_jax
from tests.runs import run_config
pangu_jax.train(run_config(), "{tmp_path}/run", stop_at=2)
"""
    srun = "srun", "--nodes=2", sys.executable, "-c", program
    result = slurm.run(*srun, PYTHONPATH=str(ROOT), JAX_NUM_CPU_DEVICES="1")
    assert result.returncode == 0 and "2 × cpu" in result.stderr, result.stderr
    assert "every start compiles afresh" in result.stderr and not list(tmp_path.glob("cache-*/*"))
    np.testing.assert_allclose(losses(tmp_path / "run"), losses(unbroken)[:2], atol=1e-5, rtol=0)
