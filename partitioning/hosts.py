"""Letting the hosts of one program agree. A host is a process; a server may run several."""

import itertools
import json
import logging
import secrets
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

EXCHANGE_SECONDS = 600
UNSHARED_CACHE = "every start compiles afresh, until PANGU_CACHE names a folder that all hosts share"

logger = logging.getLogger(__name__)
_exchanges = itertools.count()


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
    store.key_value_set(f"{key}/values/{global_state.process_id}", json.dumps(own))
    store.wait_at_barrier(key, wait)
    if global_state.process_id == 0:
        values = {int(name.rpartition("/")[2]): x for name, x in store.key_value_dir_get(f"{key}/values")}
        try:
            outcome = {"result": decide([json.loads(values[host]) for host in range(len(values))])}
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
