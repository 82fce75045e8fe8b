"""Where activations wait between a forward pass and its backward pass, some ticks later.

Each has a buffer with one row for each slot of the schedule. Chunks take turns in the slots, so they share
the buffers. A buffer is found by the activation's size and type, since the top layer saves a few more.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from partitioning.pullback import Residuals

Buffers = dict[tuple[int, str, int], Array]


def empty_buffers(rows: tuple[int, ...], kinds: list[Residuals]) -> Buffers:
    # Flat: given more axes, XLA picks one layout to write and another to read, and copies it every tick.
    return {key: jnp.zeros((*rows, key[0]), key[1]) for residuals in kinds for key in _keys(residuals)}


def save(buffers: Buffers, row: tuple[Any, ...], residuals: Residuals) -> Buffers:
    return buffers | {
        key: put(buffers[key], row, x.ravel())
        for key, x in zip(_keys(residuals), residuals.activations, strict=True)
    }


def load(buffers: Buffers, row: tuple[Any, ...], kind: Residuals) -> Residuals:
    """`kind` has the shapes of what was saved there."""
    return replace(kind, activations=[take(buffers[key], row) for key in _keys(kind)])


def take(stack: Array, index: tuple[Any, ...]) -> Array:
    rest = stack.shape[len(index) :]
    start, sizes = (*index, *[0] * len(rest)), (1,) * len(index) + rest
    return lax.dynamic_slice(stack, start, sizes, allow_negative_indices=False).reshape(rest)


def put(stack: Array, index: tuple[Any, ...], x: Array) -> Array:
    start = (*index, *[0] * x.ndim)
    return lax.dynamic_update_slice(stack, x[(None,) * len(index)], start, allow_negative_indices=False)


def _keys(residuals: Residuals) -> list[tuple[int, str, int]]:
    keys, seen = [], Counter[tuple[int, str]]()
    for x in residuals.activations:
        keys.append((x.size, x.dtype.name, seen[x.size, x.dtype.name]))
        seen[x.size, x.dtype.name] += 1
    return keys
