"""The logarithm of a softmax's denominator, for each row."""

import jax.numpy as jnp
from jax import Array, lax

LOWEST = jnp.finfo(jnp.float32).min  # in place of -inf, which less itself is not a number


def in_two_passes(x_NV: Array) -> Array:
    top_N = jnp.maximum(x_NV.max(-1), LOWEST)
    return top_N + jnp.log(jnp.exp(x_NV - top_N[:, None]).sum(-1))


def in_one_pass(x_NV: Array) -> Array:
    """For a GPU, where reading the logits costs more than working on them."""

    def join(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        (top, total), (other_top, other_total) = first, second
        ratio = jnp.exp(-jnp.abs(top - other_top))
        joined = jnp.where(top > other_top, total + ratio * other_total, other_total + ratio * total)
        return jnp.maximum(top, other_top), joined

    each = jnp.maximum(x_NV, LOWEST), jnp.ones_like(x_NV)
    top_N, total_N = lax.reduce(each, (LOWEST, jnp.float32(0)), join, (1,))
    return top_N + jnp.log(total_N)
