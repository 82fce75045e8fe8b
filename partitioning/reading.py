"""Sharing a run's reads among its processes, so that each byte leaves the store once."""

import bisect
import itertools
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax._src.distributed import global_state  # JAX has no public way to its coordinator's key-value store
from jax.sharding import NamedSharding, PartitionSpec

from input_pipeline.io.shared_reads import following, publishing
from partitioning.rules import DATA, MESH_AXES, STAGE, TENSOR

FIRST_HOST_SECONDS = 3600  # it may be waiting out an outage; if it dies, the heartbeat ends the others

Tree = Any
_blocks = itertools.count()


def first_host_reads() -> AbstractContextManager[None]:
    """In this block, which every host must enter, only the first does the work of `read_once`."""
    if (store := global_state.client) is None:
        return nullcontext()
    log = f"pangu/reads/{next(_blocks)}"
    if global_state.process_id == 0:
        return publishing(lambda number, entry: store.key_value_set_bytes(f"{log}/{number}", entry))
    return following(lambda n: store.blocking_key_value_get_bytes(f"{log}/{n}", 1000 * FIRST_HOST_SECONDS))


class BatchLoader:
    """Puts a batch on the devices. Each row is read by one process.

    The tensor and pipeline peers of a data shard all need its rows. Where they are in several processes,
    each peer takes an equal slice of the shard, padded if need be, and they all-gather the slices.
    """

    def __init__(self, mesh: Any, batch_size: int, process: int) -> None:
        self._mesh, self._batch_size = mesh, batch_size
        owners = np.reshape([device.process_index for device in mesh.devices.flat], (len(mesh.devices), -1))
        self._shard_rows, self._peers = batch_size // len(owners), owners.shape[1]
        self._slice_rows = -(-self._shard_rows // self._peers)
        self._gathers = bool((owners != owners[:, :1]).any())
        own = np.flatnonzero(owners == process).tolist()
        self.own_rows = [row for device in own for row in self._rows_of(device)]

    def put(self, rows: Tree) -> Tree:
        """The whole batch, sharded by row over the data axis, from this process's `own_rows` of it."""
        if self._gathers:
            return self._all_gather(jax.tree.map(self._slices, rows))
        by_row = NamedSharding(self._mesh, PartitionSpec(DATA))
        return jax.tree.map(
            lambda own: jax.make_array_from_process_local_data(
                by_row, own, (self._batch_size, *own.shape[1:])
            ),
            rows,
        )

    def _rows_of(self, device: int) -> range:
        shard, peer = divmod(device, self._peers)
        rows = range(shard * self._shard_rows, (shard + 1) * self._shard_rows)
        return rows[peer * self._slice_rows : (peer + 1) * self._slice_rows]

    def _slices(self, own: np.ndarray) -> jax.Array:
        def padded_slice(index: Any) -> np.ndarray:
            rows = self._rows_of((index[0].start or 0) // self._slice_rows)
            first = bisect.bisect_left(self.own_rows, rows.start)
            padded = np.zeros((self._slice_rows, *own.shape[1:]), own.dtype)
            padded[: len(rows)] = own[first : first + len(rows)]
            return padded

        shape = (self._mesh.size * self._slice_rows, *own.shape[1:])
        by_device = NamedSharding(self._mesh, PartitionSpec(MESH_AXES))
        return jax.make_array_from_callback(shape, by_device, padded_slice)

    @cached_property
    def _all_gather(self) -> Any:
        def gather(slices: Tree) -> Tree:
            whole = jax.lax.all_gather(slices, (STAGE, TENSOR), tiled=True)
            return jax.tree.map(lambda rows: rows[: self._shard_rows], whole)

        specs: dict[str, Any] = {"in_specs": PartitionSpec(MESH_AXES), "out_specs": PartitionSpec(DATA)}
        return jax.jit(jax.shard_map(gather, mesh=self._mesh, check_vma=False, **specs))
