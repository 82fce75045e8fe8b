"""Matrix products in float8: E4M3 for weights and activations, and E5M2, with its wider range, for gradients.

Each tensor has one scale, a power of two taken from its own largest value as it is now. So nothing is carried
from step to step, and a restart changes nothing. XLA turns "cast, scale and multiply" into cuBLASLt's float8
product on a GPU, and runs it as written, with the same rounding, on a CPU.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pangu_jax.kernels.xla.matmul import Product, as_rows

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2


class Float8(NamedTuple):
    values: Array
    scale: Array  # the tensor is `values * scale`


def scale_of(x: Array, dtype: DTypeLike, axes: tuple[int, ...] | None = None) -> Array:
    peak = jnp.abs(x).max(axes, keepdims=axes is not None).astype(jnp.float32)
    _, exponent = jnp.frexp(jnp.maximum(peak / float(jnp.finfo(dtype).max), 2.0**-100))
    return jnp.ldexp(jnp.where(jnp.isfinite(peak), 1.0, jnp.nan), exponent)


def quantized(x: Array, dtype: DTypeLike, scale: Array | None = None) -> Float8:
    scale = scale_of(x, dtype) if scale is None else scale
    return Float8((x * (1 / scale).astype(x.dtype)).astype(dtype), scale)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def matmul_by(product: Product, x: Array, kernel: Float8) -> Array:
    """The kernel's values may have been cast to a wider type, in which its gradient then comes."""
    return _forward(product, x, kernel)[0]


def _forward(product: Product, x: Array, kernel: Float8) -> tuple[Array, Any]:
    rounded = quantized(as_rows(x), E4M3)
    y_NO = product(
        *_scaled(x.dtype, rounded, Float8(kernel.values.astype(E4M3), kernel.scale)), 1, 0, x.dtype
    )
    # XLA would fuse a GELU that keeps its input, and then fail: the float8 product cannot give both.
    return lax.optimization_barrier(y_NO).reshape(*x.shape[:-1], -1), (x, rounded.scale, kernel)


def _backward(product: Product, saved: tuple[Array, Array, Float8], dy: Array) -> tuple[Array, Float8]:
    x, x_scale, kernel = saved
    x_NI, kernel_IO, dy_NO = _scaled(
        x.dtype,
        quantized(as_rows(x), E4M3, x_scale),
        Float8(kernel.values.astype(E4M3), kernel.scale),
        quantized(as_rows(dy), E5M2),
    )
    d_kernel_IO = product(x_NI, dy_NO, 0, 0, kernel.values.dtype)  # by the weights, not by their codes
    return product(dy_NO, kernel_IO, 1, 1, x.dtype).reshape(x.shape), Float8(d_kernel_IO, 0 * kernel.scale)


matmul_by.defvjp(_forward, _backward)


def _scaled(dtype: DTypeLike, *tensors: Float8) -> list[Array]:
    return [x.values.astype(dtype) * x.scale.astype(dtype) for x in tensors]
