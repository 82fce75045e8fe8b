"""A layer norm's three gradients in one pass over its input, where XLA takes four."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pangu_jax.kernels.hopper import tiles
from pangu_jax.kernels.hopper.tiles import Ref
from pangu_jax.kernels.xla import norm

THREADS = 128
WIDEST = 32 * THREADS * 2  # a row, its gradient and three vectors must fit in the threads' registers
TOKENS = 16  # for each block of threads, one after another


@jax.jit
def gradients(x_BTD: Array, scale_D: Array, dy_BTD: Array) -> tuple[Array, Array, Array]:
    width = len(scale_D)
    if width % (2 * THREADS) or width > WIDEST:
        return norm.gradients(x_BTD, scale_D, dy_BTD)
    x_ND, dy_ND = x_BTD.reshape(-1, width), dy_BTD.reshape(-1, width)
    blocks = len(x_ND) // math.gcd(len(x_ND), TOKENS)
    dx_ND, terms = plgpu.kernel(
        _kernel,
        out_type=(
            jax.ShapeDtypeStruct(x_ND.shape, x_ND.dtype),
            jax.ShapeDtypeStruct((blocks, 2, width), jnp.float32),
        ),
        grid=(blocks,),
        grid_names=("block",),
        kernel_name="norm_gradients",
    )(x_ND, scale_D, dy_ND)
    return dx_ND.reshape(x_BTD.shape), *terms.sum(0)


def _kernel(x: Ref, scale: Ref, dy: Ref, dx: Ref, terms: Ref) -> None:
    block, tokens, width = lax.axis_index("block"), x.shape[0] // terms.shape[0], x.shape[1]
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=math.gcd(width // THREADS, 4))

    def load(row: Ref) -> Array:
        return tiles.load(row, layout, optimized=False).astype(jnp.float32)

    def add_token(n: Array, sums: Any) -> Any:
        token = block * tokens + n
        dx_D, *more = norm.gradient_terms(
            load(x.at[token]), scale_D, load(dy.at[token]), lambda v: v.sum() / width
        )
        dx[token] = dx_D.astype(dx.dtype)
        return sums[0] + more[0], sums[1] + more[1]

    scale_D = load(scale)
    zeros_D = plgpu.layout_cast(jnp.zeros(width), layout)
    terms[block, 0], terms[block, 1] = lax.fori_loop(0, tokens, add_token, (zeros_D, zeros_D))
