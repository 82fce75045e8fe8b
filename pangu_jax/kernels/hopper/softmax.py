"""Attention's weighted mean for a tile of queries, taken a tile of keys at a time."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pangu_jax.kernels.hopper.tiles import Ref, add_products, filled, spread

TINY = 1e-30


def base_2_scale(head_size: int) -> float:
    """Scores are kept in base 2, since that is the exponential that the chip has."""
    return math.log2(math.e) * head_size**-0.5


class RunningSoftmax(NamedTuple):
    out_TK: Array
    top_T: Array
    total_T: Array

    @classmethod
    def empty(cls, shape: tuple[int, int]) -> "RunningSoftmax":
        return cls(filled(shape, 0), filled(shape[:1], -1 / TINY), filled(shape[:1], 0))

    def add(self, scores_TS: Array, v: Ref) -> "RunningSoftmax":
        scale = base_2_scale(v.shape[1])
        top_T = jnp.maximum(self.top_T, scores_TS.max(1) * scale)
        odds_TS = jnp.exp2(scores_TS * scale - spread(top_T, scores_TS.shape))
        kept_T = jnp.exp2(self.top_T - top_T)
        (out_TK,) = add_products((self.out_TK * spread(kept_T, self.out_TK.shape), odds_TS, v))
        return RunningSoftmax(out_TK, top_T, self.total_T * kept_T + odds_TS.sum(1))

    def finish(self) -> tuple[Array, Array]:
        """The mean, and the base-2 logarithm of the softmax's denominator. A query that saw no key gets 0."""
        total_T = jnp.maximum(self.total_T, TINY)
        return self.out_TK * spread(1 / total_T, self.out_TK.shape), self.top_T + jnp.log2(total_T)
