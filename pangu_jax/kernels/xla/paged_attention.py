"""The cache of keys and values, and attention over it for any device."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

KEY_BLOCK = 512


class Cache(NamedTuple):
    """Float32, bfloat16, or its bits: on a CPU, XLA would widen a whole bfloat16 array to update it."""

    keys: Array  # [L, H, C, K]
    values: Array

    def store(self, layer: ArrayLike, cells_N: Array, k_NHK: Array, v_NHK: Array) -> "Cache":
        """Cells past the end are not written."""

        def write(stack: Array, x_NHK: Array) -> Array:
            if stack.dtype == jnp.uint16:
                x_NHK = lax.bitcast_convert_type(x_NHK.astype(jnp.bfloat16), jnp.uint16)
            return stack.at[layer, :, cells_N].set(x_NHK.astype(stack.dtype), mode="drop")

        return Cache(write(self.keys, k_NHK), write(self.values, v_NHK))


class View(NamedTuple):
    """Where some queries look; see `batch.py`."""

    places_N: Array
    queries: Array  # how many are real
    cells_S: Array
    until_S: Array
    keys: Array  # how many are real


def attend(q_NHK: Array, cache: Cache, layer: ArrayLike, view: View) -> Array:
    """Goes through the keys in blocks with a running softmax, so the cost follows the keys in use."""
    block = min(KEY_BLOCK, len(view.cells_S))
    q_NHK *= q_NHK.shape[-1] ** -0.5

    def read(stack: Array, cells_S: Array) -> Array:
        x_SHK = stack[layer, :, cells_S]
        if stack.dtype == jnp.uint16:
            x_SHK = lax.bitcast_convert_type(x_SHK, jnp.bfloat16)
        return x_SHK.astype(jnp.float32)

    def add_block(number: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        top_HN, total_HN, out_HNK = sums
        entries_S = number * block + jnp.arange(block)
        cells_S, until_S = (
            x.at[entries_S].get(mode="fill", fill_value=0) for x in (view.cells_S, view.until_S)
        )
        visible_NS = (entries_S <= view.places_N[:, None]) & (view.places_N[:, None] < until_S)
        scores_HNS = jnp.einsum("NHK,SHK->HNS", q_NHK, read(cache.keys, cells_S), precision=precision)
        scores_HNS = jnp.where(visible_NS, scores_HNS, -jnp.inf)
        new_top_HN = jnp.maximum(top_HN, scores_HNS.max(-1))
        odds_HNS, kept_HN = jnp.exp(scores_HNS - new_top_HN[..., None]), jnp.exp(top_HN - new_top_HN)
        added_HNK = jnp.einsum("HNS,SHK->HNK", odds_HNS, read(cache.values, cells_S), precision=precision)
        return new_top_HN, total_HN * kept_HN + odds_HNS.sum(-1), out_HNK * kept_HN[..., None] + added_HNK

    precision = lax.Precision.HIGHEST if cache.keys.dtype == jnp.float32 else None
    zeros_HNK = jnp.zeros_like(q_NHK).swapaxes(0, 1)
    start = zeros_HNK[..., 0] + jnp.finfo(jnp.float32).min, zeros_HNK[..., 0], zeros_HNK
    _, total_HN, out_HNK = lax.fori_loop(0, -(-view.keys // block), add_block, start)
    return (out_HNK / total_HN[..., None]).swapaxes(0, 1)
