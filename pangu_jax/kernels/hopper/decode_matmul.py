"""A few rows times a matrix, at the speed at which the matrix can be read."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pangu_jax.kernels.hopper import tiles
from pangu_jax.kernels.hopper.tiles import Ref
from pangu_jax.kernels.xla.matrix import Matrix
from pangu_jax.kernels.xla.paged_attention import TILE_ROWS

ROWS_OF_X = 16
RUN = 128  # inputs in a tile of weights; in int8 they share a scale
IN_FLIGHT = 3  # tiles, for each block of threads
BLOCKS = 380  # at least; a matrix with fewer tiles of outputs is cut along its inputs too


@struct.dataclass
class StreamedMatrix(Matrix):
    def matmul(self, x: Array) -> Array:
        _, outputs, inputs = self.values.shape
        is_int8 = self.values.dtype == jnp.int8 and self.scales.shape[-1] * RUN == inputs  # type: ignore[union-attr]
        suits = x.size == ROWS_OF_X * inputs and outputs % TILE_ROWS == inputs % RUN == 0
        if not (suits and (is_int8 or self.values.dtype == jnp.bfloat16)):
            return super().matmul(x)
        x_NI = x.reshape(-1, inputs).astype(jnp.bfloat16)
        terms_PNO = _multiply(jnp.asarray(self.layer, jnp.int32)[None], x_NI, self.values, self.scales)
        return sum(terms_PNO[1:], terms_PNO[0]).reshape(*x.shape[:-1], outputs)


@jax.jit
def _multiply(layer: Array, x_NI: Array, values_LOI: Array, scales_LOG: Array | None) -> Array:
    _, outputs, inputs = values_LOI.shape
    runs = inputs // RUN
    parts = next(
        n for n in range(1, runs + 1) if runs % n == 0 and (n * outputs >= BLOCKS * TILE_ROWS or n == runs)
    )
    return plgpu.kernel(
        partial(_kernel, runs // parts),
        out_type=jax.ShapeDtypeStruct((parts, len(x_NI), outputs), jnp.float32),
        grid=(outputs // TILE_ROWS, parts),
        grid_names=("tile", "part"),
        kernel_name=f"streamed_{outputs}_by_{inputs}",
    )(layer, x_NI, values_LOI, scales_LOG)


def _kernel(runs: int, layer: Ref, x: Ref, values: Ref, scales: Ref | None, out: Ref) -> None:
    index, tile, part = layer[0], lax.axis_index("tile"), lax.axis_index("part")
    outputs = pl.ds(tile * TILE_ROWS, TILE_ROWS)

    def add_run(indices: Any, weights_OI: Any, x_NI: Ref, total_ON: Array) -> Array:
        if scales is not None:
            own = scales.at[index, outputs, part * runs + indices[0]]
            scales_O = tiles.load(own, tiles.PER_ROW, optimized=False)
            codes_OI = plgpu.layout_cast(tiles.load(weights_OI, plgpu.Layout.WGMMA_UPCAST_2X), tiles.TILE)
            weights_OI = codes_OI.astype(jnp.bfloat16) * tiles.spread(scales_O, codes_OI.shape)
        return total_ON + tiles.row_products((weights_OI, x_NI))[0]

    of_values = tiles.block((TILE_ROWS, RUN), values.dtype, lambda run: (tile, part * runs + run))
    of_x = tiles.block((x.shape[0], RUN), x.dtype, lambda run: (0, part * runs + run))
    total_ON = plgpu.emit_pipeline(
        add_run,
        grid=(runs,),
        in_specs=[of_values, of_x],
        max_concurrent_steps=IN_FLIGHT,
        init_carry=tiles.filled((TILE_ROWS, x.shape[0]), 0),
    )(values.at[index], x)
    out.at[part, :, outputs].transpose((1, 0))[...] = plgpu.layout_cast(
        total_ON, plgpu.Layout.WGMMA_TRANSPOSED
    )
