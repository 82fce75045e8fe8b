"""This process's place in a job, from the flags or from what its launcher put in the environment."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from input_pipeline.io.errors import UserError

ALONE = "PANGU_ALONE"
FIRST_PORT, PORTS = 61440, 4096  # above those that Linux hands out by itself


@dataclass(frozen=True)
class Launch:
    """On a TPU pod, JAX finds what is None here."""

    launcher: str
    num_processes: int | None = None
    process_id: int | None = None
    coordinator: str | None = None


def find_launch(
    env: Mapping[str, str],
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    tpu_pod: bool = False,
) -> Launch | None:
    """None for a lone process. One that has peers but cannot join them is refused: each would train alone."""
    is_placed = num_processes is not None or process_id is not None
    if env.get(ALONE) == "1":
        if coordinator or is_placed or tpu_pod:
            raise UserError(f"{ALONE}=1 rules out --coordinator, --num_processes, --process_id and --tpu_pod")
        return None
    coordinator = coordinator or env.get("JAX_COORDINATOR_ADDRESS")
    if coordinator and not ((match := re.fullmatch(r".+:(\d+)", coordinator)) and 0 < int(match[1]) < 2**16):
        raise UserError(f"the coordinator {coordinator} must be HOST:PORT")
    if is_placed:
        if not coordinator or num_processes is None or process_id is None:
            raise UserError("--coordinator, --num_processes and --process_id must be given together")
        if not 0 <= process_id < num_processes:
            raise UserError(f"--process_id={process_id} must be from 0 to {num_processes - 1}")
        return Launch("by hand", num_processes, process_id, coordinator)

    launches = list(_launches(env))
    if launch := next((launch for launch in launches if launch.num_processes != 1), None):
        # `srun --mpi=pmi2` sets MPICH's variables as well as its own, and only its own name a host.
        if not (coordinator or launch.coordinator):
            same = (x for x in launches if x.num_processes == launch.num_processes and x.coordinator)
            coordinator = next((x.coordinator for x in same), None)
        if not (coordinator := coordinator or launch.coordinator):
            raise UserError(
                f"{launch.launcher} started {launch.num_processes} processes, and each would train alone; "
                f"pass --coordinator=HOST:PORT with the host of rank 0, or set {ALONE}=1 if that is meant"
            )
        return Launch(launch.launcher, launch.num_processes, launch.process_id, coordinator)
    if tpu_pod or _is_tpu_pod(env):
        return Launch("Cloud TPU", coordinator=coordinator)
    if not launches:
        _check_is_alone(env, coordinator)
    return None


def _launches(env: Mapping[str, str]) -> Iterator[Launch]:
    """The innermost launcher comes first: Slurm often starts one of the others."""
    if "TORCHELASTIC_RUN_ID" in env:
        yield _torch_launch("torchrun", env)
    for name, size, rank in (
        ("Open MPI", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
        ("MVAPICH", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"),
        ("mpiexec", "PMI_SIZE", "PMI_RANK"),  # MPICH and Intel MPI
    ):
        if size in env and rank in env:
            yield Launch(name, _number(env, size), _number(env, rank))
    if "SLURM_STEP_NUM_TASKS" in env:  # srun sets it for its tasks, and a batch script does not have it
        size, rank = "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"
        yield Launch("Slurm", _number(env, size), _number(env, rank), _slurm_coordinator(env))
    elif "WORLD_SIZE" in env and "RANK" in env:  # as Kubernetes operators for PyTorch set them
        yield _torch_launch("a PyTorch launcher", env)


def _torch_launch(name: str, env: Mapping[str, str]) -> Launch:
    coordinator = None
    if "MASTER_ADDR" in env and "MASTER_PORT" in env:  # torchrun itself listens on MASTER_PORT
        coordinator = f"{env['MASTER_ADDR']}:{_number(env, 'MASTER_PORT') + 1}"
    return Launch(name, _number(env, "WORLD_SIZE"), _number(env, "RANK"), coordinator)


def _slurm_coordinator(env: Mapping[str, str]) -> str:
    """The step's first node, on a port that other jobs and steps there are unlikely to take."""
    host = "127.0.0.1"
    if _number(env, "SLURM_STEP_NUM_NODES") > 1:
        host = first_host(env["SLURM_STEP_NODELIST"])
    offset = (_number(env, "SLURM_JOB_ID") + 257 * _number(env, "SLURM_STEP_ID")) % PORTS
    return f"{host}:{env.get('JAX_COORDINATOR_PORT', FIRST_PORT + offset)}"


def first_host(node_list: str) -> str:
    """Of a list in Slurm's short form, such as `rack[1-2]-gpu[07,09-12],spare`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def _is_tpu_pod(env: Mapping[str, str]) -> bool:
    workers = env.get("TPU_PROCESS_ADDRESSES", env.get("TPU_WORKER_HOSTNAMES", ""))
    slices = _number(env, "MEGASCALE_NUM_SLICES", "1")
    return "," in workers or bool(env.get("TPU_PROCESS_ADDRESSES_PATH")) or slices > 1


def _check_is_alone(env: Mapping[str, str], coordinator: str | None) -> None:
    if (nodes := _number(env, "SLURM_JOB_NUM_NODES", "1")) > 1:
        raise UserError(
            f"this Slurm job has {nodes} nodes, but only this one would train; "
            f"put srun before the command, or set {ALONE}=1 if that is meant"
        )
    if coordinator:
        raise UserError(
            f"the coordinator is {coordinator}, but no launcher says how many processes there are; "
            "pass --num_processes and --process_id"
        )
    if "PMIX_RANK" in env:
        raise UserError(
            "a PMIx launcher started this process without saying how many others there are; pass "
            f"--coordinator, --num_processes and --process_id, or set {ALONE}=1 if there are none"
        )


def _number(env: Mapping[str, str], name: str, default: str = "") -> int:
    if not (text := env.get(name) or default).isdecimal():
        raise UserError(f"the launcher's variable {name}={text} must be a whole number")
    return int(text)
