"""Several processes as one program: joining them, and letting them agree."""

import itertools
import json
import logging
import os
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax._src.distributed import global_state  # JAX has no public way to its coordinator's key-value store
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from input_pipeline.io.errors import UserError
from partitioning.gpus import assign_gpus, visible_gpus
from partitioning.launchers import ALONE, Launch, find_launch

HEARTBEAT_SECONDS = 60
JOIN_SECONDS = 300
EXCHANGE_SECONDS = 600
UNSHARED_CACHE = "every start compiles afresh, until PANGU_CACHE names a folder that all hosts share"

logger = logging.getLogger(__name__)
_exchanges = itertools.count()


def join_cluster(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    tpu_pod: bool = False,
    seconds: int = JOIN_SECONDS,
) -> Launch | None:
    """Call before any other use of JAX. A lone process looks up no address. A second call only checks."""
    launch = None
    if not jax.distributed.is_initialized():
        launch = find_launch(os.environ, coordinator, num_processes, process_id, tpu_pod)
    if launch:
        connect(launch, seconds)
        claim_gpus()
    check_devices()
    return launch


def connect(launch: Launch, seconds: int = JOIN_SECONDS) -> None:
    host, _, port = (launch.coordinator or "").rpartition(":")
    is_loopback = host == "localhost" or host.startswith("127.")  # else JAX listens on every interface
    if launch.process_id == 0:
        logger.info(
            "waiting for %d processes (%s) at %s", launch.num_processes, launch.launcher, launch.coordinator
        )
        try:
            socket.create_server((host if is_loopback else "", int(port))).close()
        except OSError as error:
            raise UserError(
                f"process 0 cannot listen on port {port} ({os.strerror(error.errno or 0)}); "
                "choose another with --coordinator=HOST:PORT"
            ) from None
    jax.config.update("jax_enable_preemption_service", False)  # the training loop handles SIGTERM
    deadline = threading.Timer(seconds, _give_up, (launch, seconds))
    deadline.start()
    try:
        jax.distributed.initialize(
            launch.coordinator,
            launch.num_processes,
            launch.process_id,
            cluster_detection_method="deactivate" if launch.num_processes else None,
            initialization_timeout=seconds + 30,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            coordinator_bind_address=launch.coordinator if is_loopback else None,
        )
    except ValueError as error:
        raise UserError(f"JAX finds no TPU pod here; is this a Cloud TPU machine? ({error})") from None
    except RuntimeError as error:
        raise UserError(
            f"this process cannot join the others that {launch.launcher} started; train before any other "
            f"use of JAX, or set {ALONE}=1 to train alone ({error})"
        ) from None
    finally:
        deadline.cancel()
    require_same("version of JAX", jax.__version__)


def _give_up(launch: Launch, seconds: int) -> None:
    """XLA's own time-out aborts with a stack dump, and nothing can interrupt its wait."""
    logger.error(
        "error: the processes did not all meet at %s within %d s. Check that every one was started, that "
        "this is process 0's host, and that no firewall closes the port.",
        launch.coordinator or "the pod's first worker",
        seconds,
    )
    os._exit(1)


def claim_gpus() -> None:
    """Leaves JAX only this process's share of the GPUs. One that the user has named stands."""
    platforms, named = platforms_asked_for(), jax.config.values["jax_cuda_visible_devices"]
    uses_gpus = not platforms or {"cuda", "gpu"} & set(platforms.split(","))
    allowed = {
        str(ordinal): uuid
        for ordinal, uuid in enumerate(visible_gpus() if uses_gpus else [])
        if named == "all" or str(ordinal) in named.split(",")
    }
    if places := decide_on_first_host(list(allowed.values()), assign_gpus)[global_state.process_id]:
        jax.config.update("jax_cuda_visible_devices", ",".join(list(allowed)[place] for place in places))


def platforms_asked_for() -> str | None:
    return jax.config.values["jax_platforms"]


def check_devices() -> None:
    if jax.process_count() > 1 and not jax.distributed.is_initialized():  # a TPU finds its peers by itself
        raise UserError(
            f"this host is one of {jax.process_count()} in a TPU pod, and they could not save a checkpoint "
            "together; pass --tpu_pod"
        )
    require_same("number of devices", f"{jax.local_device_count()} × {jax.local_devices()[0].device_kind}")


def place_in_job() -> tuple[int, int]:
    """This process's index and the number of processes, known before JAX has found its devices."""
    return global_state.process_id, global_state.num_processes


def decide_on_first_host(own: Any, decide: Callable[[list[Any]], Any]) -> Any:
    """Every host gets what `decide` makes of all their values, or its UserError. Values travel as JSON.

    This goes through the coordinator, so it works before JAX has found its devices, and compiles nothing.
    """
    if (store := global_state.client) is None:
        return decide([own])
    key, wait = f"pangu/{next(_exchanges)}", 1000 * EXCHANGE_SECONDS
    store.key_value_set(f"{key}/{global_state.process_id}", json.dumps(own))
    if global_state.process_id == 0:
        values = [store.blocking_key_value_get(f"{key}/{n}", wait) for n in range(global_state.num_processes)]
        try:
            outcome = {"result": decide(list(map(json.loads, values)))}
        except UserError as error:
            outcome = {"error": str(error)}
        store.key_value_set(f"{key}/outcome", json.dumps(outcome))
    outcome = json.loads(store.blocking_key_value_get(f"{key}/outcome", wait))
    if "error" in outcome:
        raise UserError(outcome["error"])
    return outcome["result"]


def require_same(name: str, own: str) -> None:
    def compare(values: list[str]) -> None:
        for host, value in enumerate(values):
            if value != values[0]:
                raise UserError(
                    f"all hosts need the same {name}, but host 0 has {values[0]} and host {host} {value}"
                )

    decide_on_first_host(own, compare)


def hosts_blind_to(folder: epath.Path) -> list[int]:
    """The hosts that do not find a file which the first host writes in `folder`."""

    def write(_: list[None]) -> str:
        name = f".probe-{secrets.token_hex(4)}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text("")
        except OSError as error:
            raise UserError(f"host 0 cannot write in {folder}: {error.strerror or error}") from None
        return name

    def count(found: list[bool]) -> list[int]:
        probe.unlink()
        return [host for host, is_there in enumerate(found) if not is_there]

    probe = folder / decide_on_first_host(None, write)
    return decide_on_first_host(probe.exists(), count)


def drop_unshared_compilation_cache() -> None:
    """Only host 0 writes it. If that host alone skipped a compile, the rest would await its autotuning."""
    if jax.process_count() > 1 and not share_compilation_cache():
        drop_compilation_cache()
        if jax.process_index() == 0:
            logger.info("%s", UNSHARED_CACHE)


def share_compilation_cache() -> bool:
    folder = jax.config.values["jax_compilation_cache_dir"]
    try:
        return decide_on_first_host(bool(folder), all) and not hosts_blind_to(epath.Path(folder))
    except UserError:
        return False


def drop_compilation_cache() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    reset_cache()


def from_all_hosts(numbers: Sequence[int]) -> np.ndarray:
    """[hosts, numbers]. No host goes on until all have called it."""
    own = np.asarray(numbers, np.uint32)
    return own[None] if jax.process_count() == 1 else multihost_utils.process_allgather(own)


class AnyHost:
    """An all-reduce of flags by OR that no step waits for. On several hosts it answers one call late."""

    def __init__(self, mesh: Mesh) -> None:
        self._sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._reduce = jax.jit(lambda x: jnp.any(x, 0), out_shardings=NamedSharding(mesh, PartitionSpec()))
        self._pending: Any = None

    def __call__(self, *flags: bool) -> list[bool]:
        if jax.process_count() == 1:
            return list(flags)
        result = np.zeros(len(flags), bool) if self._pending is None else np.asarray(self._pending)
        # The caller is about to act on what is true in `result`. Sent again, it would be acted on twice.
        own = np.tile(np.array(flags) & ~result, (len(self._sharding.addressable_devices), 1))
        self._pending = self._reduce(jax.make_array_from_process_local_data(self._sharding, own))
        return result.tolist()
