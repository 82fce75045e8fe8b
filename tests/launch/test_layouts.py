"""Real launchers hand out a stand-in driver's GPUs, and the processes take each of them once."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import ROOT, command_line
from tests.launch.cluster import require
from tests.runs import flags

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
COORDINATOR = {"JAX_COORDINATOR_ADDRESS": "127.0.0.1:8476"}


@pytest.fixture(scope="module")
def print_gpus(tmp_path_factory):
    require("gcc")
    folder = tmp_path_factory.mktemp("driver")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", HERE / "driver.c"], check=True)
    variables = [f"LD_LIBRARY_PATH={folder}", f"PYTHONPATH={ROOT}", "JAX_PLATFORMS=cuda"]
    return ["env", *variables, sys.executable, HERE / "print_gpus.py"]


def gpus(nodes, each):
    return [f"node{node + 1}/{number}" for node in range(nodes) for number in range(each)]


@pytest.mark.parametrize(
    "layout, expected",
    [
        ("--nodes=2 --ntasks-per-node=1 --gpus-per-node=4", gpus(2, 4)),
        ("--nodes=2 --ntasks-per-node=2 --gpus-per-node=2 --distribution=cyclic", gpus(2, 2)),
        ("--nodelist=node1 --nodes=1 --ntasks=2 --gpus-per-task=1", gpus(1, 2)),
        ("--nodelist=node1 --nodes=1 --ntasks=2 --gpus-per-task=2", gpus(1, 4)),
        ("--nodelist=node1 --nodes=1 --ntasks=2 --gres=gpu:4 --mpi=pmi2", gpus(1, 4)),
    ],
)
def test_srun_uses_every_gpu_once(slurm, print_gpus, layout, expected):
    assert sorted(slurm.output("srun", *layout.split(), *print_gpus).split()) == expected


def test_tasks_that_would_share_a_gpu_all_say_so(slurm, print_gpus):
    result = slurm.run("srun", "--nodes=1", "--ntasks=2", "--gres=gpu:1", *print_gpus)
    assert result.returncode == 1 and result.stderr.count("2 processes cannot split the 1 GPUs") == 2


@pytest.mark.parametrize("mpirun", ["mpirun.openmpi --oversubscribe", "mpirun.mpich"])
def test_mpirun_uses_every_gpu_once_or_is_refused(cluster, print_gpus, mpirun):
    require(mpirun.split()[0])
    launch = [*mpirun.split(), "-np", 2, *print_gpus]
    assert sorted(cluster.output(*launch, **COORDINATOR).split()) == gpus(1, 4)
    result = cluster.run(*launch)
    assert result.returncode and "started 2 processes, and each would train alone" in result.stderr


def test_gpus_that_the_user_names_are_the_ones_split(cluster, print_gpus):
    require("mpirun.mpich")
    taken = cluster.output("mpirun.mpich", "-np", 2, *print_gpus, **COORDINATOR, JAX_LOCAL_DEVICE_IDS="1,3")
    assert sorted(taken.split()) == ["node1/1", "node1/3"]


@pytest.mark.torch
def test_torchrun_uses_every_gpu_once(cluster, print_gpus):
    pytest.importorskip("torch")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    assert sorted(cluster.output(*torchrun, "--master-addr=127.0.0.1", *print_gpus).split()) == gpus(1, 4)


def test_a_job_of_two_nodes_without_srun_is_refused(slurm, tmp_path):
    script, log = tmp_path / "job.sh", tmp_path / "log"
    script.write_text('#!/bin/sh\nexec "$@"\n')
    train = command_line(*flags(tmp_path / "run"))
    assert slurm.run("sbatch", "--wait", "--nodes=2", f"--output={log}", script, *train).returncode == 1
    assert "has 2 nodes, but only this one would train" in log.read_text()
    assert not (tmp_path / "run").exists()
