"""Several processes as one program: starting them, and letting them agree."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from input_pipeline.io.errors import UserError

HEARTBEAT_SECONDS = 60


def join_cluster(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    tpu_pod: bool = False,
) -> None:
    """Call before any other use of JAX. A lone process does nothing here, and so looks up no address."""
    options = cluster_options(coordinator, num_processes, process_id, tpu_pod)
    if options is not None and not jax.distributed.is_initialized():
        jax.config.update("jax_enable_preemption_service", False)  # the training loop handles SIGTERM
        jax.distributed.initialize(**options, heartbeat_timeout_seconds=HEARTBEAT_SECONDS)


def cluster_options(
    coordinator: str | None, num_processes: int | None, process_id: int | None, tpu_pod: bool
) -> dict[str, Any] | None:
    """What `jax.distributed.initialize` needs, or None for a lone process."""
    env = os.environ
    options: dict[str, Any] = {}
    if coordinator:
        host, _, port = coordinator.rpartition(":")
        if not host or not port.isdecimal():
            raise UserError(f"--coordinator={coordinator} must be HOST:PORT")
        options["coordinator_address"] = coordinator
        if host == "localhost" or host.startswith("127."):  # JAX would listen on every interface
            options["coordinator_bind_address"] = coordinator
    if num_processes is not None or process_id is not None:
        if not coordinator or num_processes is None or process_id is None:
            raise UserError("--coordinator, --num_processes and --process_id must be given together")
        if not 0 <= process_id < num_processes:
            raise UserError(f"--process_id={process_id} must be from 0 to {num_processes - 1}")
        return options | {
            "num_processes": num_processes,
            "process_id": process_id,
            "cluster_detection_method": "deactivate",
        }
    # Only variables that a launcher sets for its tasks: a shell inside an allocation is still alone.
    if int(env.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        if not coordinator:
            raise UserError("under Open MPI, pass --coordinator=HOST:PORT with the host of rank 0")
        # JAX's own detection needs a variable that Open MPI 5 no longer sets.
        place = int(env["OMPI_COMM_WORLD_SIZE"]), int(env["OMPI_COMM_WORLD_RANK"])
        own_gpu = {"local_device_ids": [int(env["OMPI_COMM_WORLD_LOCAL_RANK"])]}
        return (cluster_options(coordinator, *place, tpu_pod) or {}) | own_gpu
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return options | {"cluster_detection_method": "slurm"}
    if tpu_pod or "," in env.get("TPU_WORKER_HOSTNAMES", "") or int(env.get("MEGASCALE_NUM_SLICES", 1)) > 1:
        return options
    if coordinator:
        raise UserError("outside Slurm and Open MPI, --coordinator needs --num_processes and --process_id")
    return None


def from_all_hosts(numbers: Sequence[int]) -> np.ndarray:
    """[hosts, numbers]. No host goes on until all have called it."""
    own = np.asarray(numbers, np.uint32)
    return own[None] if jax.process_count() == 1 else multihost_utils.process_allgather(own)


class Ballot:
    """Tells every host whether any host raised each flag, without making a step wait for the answer."""

    def __init__(self, mesh: Mesh) -> None:
        self._ballots = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._count = jax.jit(
            lambda flags: jnp.any(flags, 0), out_shardings=NamedSharding(mesh, PartitionSpec())
        )
        self._counted: Any = None

    def any(self, *flags: bool) -> list[bool]:
        """On several hosts the answer is to the call before, and a flag that just won sits one call out."""
        if jax.process_count() == 1:
            return list(flags)
        answer = np.zeros(len(flags), bool) if self._counted is None else np.asarray(self._counted)
        own = np.tile(np.array(flags) & ~answer, (len(self._ballots.addressable_devices), 1))
        self._counted = self._count(jax.make_array_from_process_local_data(self._ballots, own))
        return answer.tolist()
