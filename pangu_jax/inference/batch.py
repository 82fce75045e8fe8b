"""What one step of the model is told: tokens of any sequences, side by side, and which keys each sees.

The KV cache is a pool of slots that hold one token's keys and values each. A step lists the slots that it
needs, its own among them. The token at place p of that list sees entry s when s <= p < until[s]. That one
rule covers unrelated sequences, a prefix that several share, and a whole tree of continuations.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array


class Batch(NamedTuple):
    ids_N: Any
    positions_N: Any
    places_N: Any  # rising
    wanted_W: Any  # the tokens whose logits are needed, rising
    slots_S: Any
    until_S: Any


class Counts(NamedTuple):
    """How much of a padded batch is real."""

    tokens: Any
    wanted: Any
    keys: Any


def placeholder(index: Any) -> Any:
    """The id that a step is given for a token of the step before, which the host has not yet seen."""
    return -1 - index


def resolved(ids: Array, last_sampled: Array) -> Array:
    return jnp.where(ids < 0, last_sampled[placeholder(ids)], ids)


def padded(values: Any, length: int) -> np.ndarray:
    out = np.zeros(length, np.int32)
    out[: len(values)] = values
    return out


def bucket(size: int, buckets: tuple[int, ...]) -> int:
    return next(limit for limit in buckets if limit >= size)
