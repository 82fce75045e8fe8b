"""Restores a host's share of many tensors at once, through Orbax, whatever plan wrote them."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import orbax.checkpoint as ocp

from input_pipeline.io.errors import UserError
from pangu_jax.storage.checkpoints import METADATA_ERRORS, Checkpoint
from pangu_jax.storage.key_value_store import DamagedError
from partitioning.stacks import Blocks

TENSORS_AT_ONCE = 16  # hides a store's latency, and bounds the memory for blocks in flight


def restore(checkpoint: Checkpoint, targets: Mapping[str, Blocks]) -> None:
    """Fills each of this host's blocks in place. It reads only the stored blocks that overlap them."""
    checkpoint.require(targets)
    if not (wanted := {name: 0 for name, target in targets.items() if target.own}):
        return
    registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, _Handler(checkpoint, targets)))
    # Not Orbax's Checkpointer: that ends in a barrier, which a host that found damage would never reach.
    orbax = ocp.PyTreeCheckpointHandler(type_handler_registry=registry)
    with checkpoint.reading("_METADATA"):
        try:
            orbax.restore(checkpoint.path, args=ocp.args.PyTreeRestore(wanted, partial_restore=True))
        except METADATA_ERRORS:  # the handler has explained every other error
            raise DamagedError(f"{checkpoint.path / '_METADATA'} is damaged") from None


class _Handler(ocp.type_handlers.NumpyHandler):
    def __init__(self, checkpoint: Checkpoint, targets: Mapping[str, Blocks]) -> None:
        super().__init__()
        self._checkpoint, self._targets = checkpoint, targets

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> Sequence[Any]:
        with ThreadPoolExecutor(TENSORS_AT_ONCE) as threads:
            return list(threads.map(self._fill, [info.name for info in infos]))

    def _fill(self, name: str) -> np.ndarray:
        tensor, target = self._checkpoint.tensor(name), self._targets[name]
        if tensor.shape != target.shape:
            raise UserError(
                f"in {self._checkpoint.path}, {name} has shape {tensor.shape}, not {target.shape}"
            )
        tensor.read_into(target.own)
        return target.own[0][1]
