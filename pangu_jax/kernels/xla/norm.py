"""Layer normalisation, in float32 whatever the type of its input, and its gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

NORM_EPSILON = 1e-5

Gradients = Callable[[Array, Array, Array], tuple[Array, Array, Array]]
Mean = Callable[[Array], Array]  # over each token's numbers

_mean: Mean = partial(jnp.mean, axis=-1, keepdims=True)


def layer_norm(x: Array, scale_D: Array, bias_D: Array) -> Array:
    return (_standardized(x.astype(jnp.float32), _mean)[0] * scale_D + bias_D).astype(x.dtype)


def layer_norm_with(gradients: Gradients) -> Callable[[Array, Array, Array], Array]:
    """`layer_norm` with a backward pass that stores only the input."""
    norm: Any = jax.custom_vjp(layer_norm)
    norm.defvjp(
        lambda x, scale_D, bias_D: (layer_norm(x, scale_D, bias_D), (x, scale_D)),
        lambda saved, dy: gradients(saved[0], saved[1], dy),
    )
    return norm


def gradients(x_BTD: Array, scale_D: Array, dy_BTD: Array) -> tuple[Array, Array, Array]:
    """By the input, the scale and the bias."""
    dx_BTD, *terms = gradient_terms(x_BTD.astype(jnp.float32), scale_D, dy_BTD.astype(jnp.float32), _mean)
    return dx_BTD.astype(x_BTD.dtype), terms[0].sum((0, 1)), terms[1].sum((0, 1))


def gradient_terms(x: Array, scale_D: Array, dy: Array, mean: Mean) -> tuple[Array, Array, Array]:
    """The same, before the last two are summed over the tokens."""
    (standard, factor), d_standard = _standardized(x, mean), dy * scale_D
    return (
        factor * (d_standard - mean(d_standard) - standard * mean(d_standard * standard)),
        dy * standard,
        dy,
    )


def _standardized(x: Array, mean: Mean) -> tuple[Array, Array]:
    """With one over the standard deviation."""
    x -= mean(x)
    factor = lax.rsqrt(mean(x * x) + NORM_EPSILON)
    return x * factor, factor
