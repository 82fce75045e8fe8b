"""What is made of a launcher's variables and of the GPUs in sight. The other files run the real launchers."""

import random

import jax
import pytest

from input_pipeline.io.errors import UserError
from partitioning.cluster import join_cluster
from partitioning.gpus import assign_gpus
from partitioning.launchers import Launch, find_launch, first_host

SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NUM_NODES": "2",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[03-04]",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_PROCID": "1",
}
TORCH = {"RANK": "9", "WORLD_SIZE": "16", "MASTER_ADDR": "gpu03", "MASTER_PORT": "29500"}
OPEN_MPI = {"OMPI_COMM_WORLD_SIZE": "16", "OMPI_COMM_WORLD_RANK": "9"}


@pytest.mark.parametrize(
    "env, expected",
    [
        ({}, None),
        ({"SLURM_JOB_NUM_NODES": "1", "SLURM_NTASKS": "8"}, None),  # a batch script: one process, all GPUs
        (SRUN | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"}, None),
        (SRUN | {"PANGU_ALONE": "1"}, None),
        ({"WORLD_SIZE": "16"}, None),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, None),
        (SRUN, Launch("Slurm", 2, 1, "gpu03:61447")),
        (SRUN | TORCH, Launch("Slurm", 2, 1, "gpu03:61447")),  # exported by a script, alike for all tasks
        (SRUN | TORCH | {"TORCHELASTIC_RUN_ID": "x"}, Launch("torchrun", 16, 9, "gpu03:29501")),
        (TORCH, Launch("a PyTorch launcher", 16, 9, "gpu03:29501")),
        (SRUN | OPEN_MPI | {"JAX_COORDINATOR_ADDRESS": "a:1"}, Launch("Open MPI", 16, 9, "a:1")),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, Launch("Cloud TPU")),
        ({"TPU_PROCESS_ADDRESSES": "a:8471,b:8471"}, Launch("Cloud TPU")),
        ({"TPU_PROCESS_ADDRESSES_PATH": "/etc/workers"}, Launch("Cloud TPU")),
        ({"MEGASCALE_NUM_SLICES": "2"}, Launch("Cloud TPU")),
    ],
)
def test_the_innermost_launcher_places_the_process(env, expected):
    assert find_launch(env) == expected


@pytest.mark.parametrize(
    "env, flags, message",
    [
        (SRUN | OPEN_MPI, {}, "each would train alone; pass --coordinator"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, {}, "each would train alone"),
        ({"JAX_COORDINATOR_ADDRESS": "a:1"}, {}, "pass --num_processes and --process_id"),
        ({"PMIX_RANK": "0"}, {}, "a PMIx launcher"),
        ({"RANK": "first", "WORLD_SIZE": "2"}, {}, "RANK=first must be a whole number"),
        ({}, {"coordinator": "a:1", "num_processes": 2}, "must be given together"),
        ({}, {"coordinator": "a:1", "num_processes": 2, "process_id": 2}, "from 0 to 1"),
        ({}, {"coordinator": "a:70000"}, "must be HOST:PORT"),
        ({"PANGU_ALONE": "1"}, {"tpu_pod": True}, "rules out"),
    ],
)
def test_a_launch_that_cannot_join_is_refused(env, flags, message):
    with pytest.raises(UserError, match=message):
        find_launch(env, **flags)


def test_a_tpu_pod_that_has_not_joined_is_refused_at_the_start(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)  # as libtpu reports, with no coordinator
    with pytest.raises(UserError, match="pass --tpu_pod"):
        join_cluster()


@pytest.mark.parametrize(
    "nodes, first",
    [("a", "a"), ("a,b[1-2]", "a"), ("n[007,010-15],m", "n007"), ("r[1-2]-g[07,09]-ib,x", "r1-g07-ib")],
)
def test_the_first_of_slurms_nodes(nodes, first):
    assert first_host(nodes) == first


@pytest.mark.parametrize("seed", range(30))
def test_every_gpu_is_taken_once(seed):
    draw = random.Random(seed)
    share, visible = draw.choice([1, 2, 4, 8]), []
    for group in range(draw.randint(1, 6)):  # a server, or what one container or cgroup shows
        processes = draw.randint(1, 8 // share)
        gpus = [f"{group}-{number}" for number in range(share * processes)]
        visible += [draw.sample(gpus, len(gpus)) for _ in range(processes)]
    draw.shuffle(visible)
    taken = [
        [own[place] for place in places] for own, places in zip(visible, assign_gpus(visible), strict=True)
    ]
    assert sorted(gpu for own in taken for gpu in own) == sorted(set().union(*visible))
    assert {len(own) for own in taken} == {share}


def test_processes_take_a_servers_gpus_in_order():
    """So that a tensor group is neighbours, and a task is near the GPU that Slurm placed it by."""
    assert assign_gpus([list("dcba")] * 2) == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    "visible, message",
    [
        (["a", "a"], "2 processes cannot split the 1 GPUs"),
        (["ab", "bc"], "processes 0 and 1 see some of the same GPUs"),
        (["ab", ""], "process 1 has 0 GPUs and process 0 has 2"),
    ],
)
def test_a_layout_that_would_share_or_lack_a_gpu_is_refused(visible, message):
    with pytest.raises(UserError, match=message):
        assign_gpus(visible)
