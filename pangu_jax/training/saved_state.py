"""The train state under a checkpoint's names, which do not depend on the plan."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from pangu_jax.storage.checkpoints import Checkpoint
from pangu_jax.storage.placing import name_weights, place_weights
from pangu_jax.training.optimizer import LossScale, Moments
from pangu_jax.training.step import Trainer, TrainState
from partitioning.trainable import select


def to_tensors(trainer: Trainer, state: TrainState) -> dict[str, Any]:
    """Frozen weights are left out."""
    moments, weights = state.optimizer, select(trainer.trainable, state.weights)
    trees = {"weights": weights, "first_moment": moments.first, "second_moment": moments.second}
    scalars = {"optimizer.count": moments.updates} | {
        f"loss_scale.{k}": x for k, x in state.loss_scale._asdict().items()
    }
    tensors: dict[str, Any] = {name: np.array(x) for name, x in scalars.items()}
    for group, tree in trees.items():
        tensors |= {
            f"{group}.{name}": blocks for name, blocks in name_weights(trainer.placement, tree).items()
        }
    return tensors


def from_checkpoint(
    trainer: Trainer, checkpoint: Checkpoint, frozen: Mapping[str, Any] | None = None
) -> TrainState:
    """`frozen` has the weights that the checkpoint leaves out."""

    def weight(name: str) -> Any:
        return frozen[name] if frozen and name in frozen else checkpoint.tensor(f"weights.{name}")

    def tree(group: str, specs: Any) -> Any:
        return place_weights(trainer.placement, lambda name: checkpoint.tensor(f"{group}.{name}"), specs)

    def scalar(name: str) -> jax.Array:
        value = np.asarray(checkpoint.tensor(name))
        return jax.make_array_from_callback((), trainer.placement.everywhere, lambda _: value)

    specs = trainer.optimizer.shaped_like(trainer.trainable, None)
    moments = Moments(
        scalar("optimizer.count"), tree("first_moment", specs.first), tree("second_moment", specs.second)
    )
    loss_scale = LossScale(*(scalar(f"loss_scale.{name}") for name in LossScale._fields))
    return TrainState(place_weights(trainer.placement, weight), moments, loss_scale)
