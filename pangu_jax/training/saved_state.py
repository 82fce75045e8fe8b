"""The train state as a checkpoint holds it: a flat mapping, under names that do not depend on the plan."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from input_pipeline.io.errors import UserError
from pangu_jax.model.weights import stored_names
from pangu_jax.storage.checkpoints import Checkpoint
from pangu_jax.training.step import Trainer, TrainState
from partitioning.optimizer_state import StateArray, map_state
from partitioning.stacks import assemble, copy_to_host
from partitioning.trainable import select

# AdamW's and Muon's state has names of its own, so that a new optax cannot change the format.
BUILT_IN_NAMES = {"mu": "first_moment", "nu": "second_moment", "count": "optimizer.count"}


def to_tensors(trainer: Trainer, state: TrainState) -> dict[str, Any]:
    """This host's share of each tensor, copied to its memory. Frozen weights are left out."""
    tensors: dict[str, Any] = {}

    def add(array: StateArray, x: jax.Array) -> None:
        parts = copy_to_host(trainer.placement, array.spec, x) if array.spec else [np.array(x)]
        tensors.update(zip(_names(trainer, array), parts, strict=True))

    map_state(add, state._replace(weights=select(trainer.trainable, state.weights)), trainer.placement.specs)
    return tensors


def from_checkpoint(
    trainer: Trainer, checkpoint: Checkpoint, frozen: Mapping[str, Any] | None = None
) -> TrainState:
    """`frozen` has the weights that the checkpoint leaves out."""
    placement, stored = trainer.placement, {f"weights.{name}": x for name, x in (frozen or {}).items()}
    stored |= {name: checkpoint.tensor(name) for name in checkpoint.names}
    wanted = jax.tree.leaves(
        map_state(lambda x, _: _names(trainer, x), trainer.state_shapes, placement.specs)
    )
    if odd := sorted(stored.keys() ^ set(wanted)):
        has = f"has {odd[0]}, which this run does not" if odd[0] in stored else f"lacks the tensor {odd[0]}"
        raise UserError(f"{checkpoint.path} {has}; resume with the model and optimizer that wrote it")

    def place(array: StateArray, like: Any) -> jax.Array:
        tensors = [stored[name] for name in _names(trainer, array)]
        if array.spec:
            return assemble(placement, array.spec, tensors, like.dtype)
        value = np.asarray(tensors[0], like.dtype)
        return jax.make_array_from_callback(like.shape, placement.everywhere, lambda _: value)

    return map_state(place, trainer.state_shapes, placement.specs)


def _names(trainer: Trainer, array: StateArray) -> list[str]:
    """Such as `weights.NAME` and `loss_scale.scale`, or `optimizer.0.mu.NAME` for a user's own optimizer."""
    steps = [jax.tree_util.keystr([step], simple=True) for step in array.role]
    if steps[0] == "optimizer":
        steps = steps[1:] if trainer.config.optimizer.transform else [BUILT_IN_NAMES[steps[-1]]]
    weights = stored_names(array.weight, array.spec.shape[0]) if array.spec else None
    return [".".join([*steps, name]) for name in weights] if weights else [".".join(steps)]
