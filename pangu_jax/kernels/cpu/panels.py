"""Products with a matrix that is laid out in the order in which it is read.

A panel holds sixteen outputs, input after input. Four rows at a time run down a panel with their sums in
registers, while the next panel is prefetched. Each row is summed in the same order whatever its neighbours.
Against int8 and int4 codes the rows are rounded to 16 bits, which is as fast as 8 and loses next to nothing.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from flax import struct
from jax import Array, lax
from numba import types
from numba.extending import overload

from pangu_jax.kernels.cpu import lanes
from pangu_jax.kernels.cpu.calls import launch, operand, result, size
from pangu_jax.kernels.cpu.compiling import compiled
from pangu_jax.kernels.cpu.lanes import WIDTH
from pangu_jax.kernels.xla.matrix import Matrix

# What a lane of a panel holds, for each stored type.
LANE_TYPES: dict[Any, Any] = {
    np.float32: np.float32,
    ml_dtypes.bfloat16: np.uint16,
    np.float16: np.int16,
    np.int8: np.int32,
    np.uint8: np.uint32,
}
STORED_TYPES = {lane: stored for stored, lane in LANE_TYPES.items()}
TASK_ROWS = 16
PREFETCH_DISTANCE = 256  # array elements, when there is a single row


@struct.dataclass
class Panels(Matrix):
    """Values and scales are [L, panels, lanes along the inputs, 16]."""

    @staticmethod
    def arrange(values_OI: np.ndarray) -> np.ndarray:
        if len(values_OI) % WIDTH:
            values_OI = np.pad(values_OI, [(0, -len(values_OI) % WIDTH), (0, 0)])
        lane_type = LANE_TYPES[values_OI.dtype.type]
        if np.dtype(lane_type).itemsize != values_OI.itemsize:
            values_OI = np.ascontiguousarray(values_OI)
        return values_OI.view(lane_type).reshape(len(values_OI) // WIDTH, WIDTH, -1).swapaxes(1, 2)

    def __len__(self) -> int:
        return self.values.shape[1] * WIDTH

    def matmul(self, x: Array) -> Array:
        x_NI, dtype = x.reshape(-1, x.shape[-1]), self.values.dtype
        rows, layer = jnp.asarray(self.rows, jnp.int32), jnp.asarray(self.layer, jnp.int32)
        out = jax.ShapeDtypeStruct((len(x_NI), len(self)), jnp.float32)
        tasks = -(-self.values.shape[1] // 2)
        if self.scales is None:
            y_NO = launch(_float_kernel, dtype, tasks, out, x_NI, rows, self.values, layer)
        else:
            rounded = jax.ShapeDtypeStruct(x_NI.shape, jnp.int16), jax.ShapeDtypeStruct((len(x_NI),), x.dtype)
            x_NI, units_N = launch(_rounding_kernel, dtype, -(-len(x_NI) // TASK_ROWS), rounded, x_NI, rows)
            y_NO = launch(
                _code_kernel, dtype, tasks, out, x_NI, rows, self.values, layer, self.scales, units_N
            )
        return y_NO.reshape(*x.shape[:-1], -1)

    def _gather(self, stack: Array, outputs: Array) -> Array:
        found = stack[self.layer, outputs // WIDTH, :, outputs % WIDTH]
        return lax.bitcast_convert_type(found, STORED_TYPES[stack.dtype.type]).reshape(*outputs.shape, -1)


def _float_kernel(lane_type: Any) -> Callable[[int, int], bool]:
    def kernel(frame: int, task: int) -> bool:
        _task(frame, task, operand(frame, 1, np.float32), operand(frame, 3, lane_type), None, None)
        return True

    return kernel


def _code_kernel(lane_type: Any) -> Callable[[int, int], bool]:
    def kernel(frame: int, task: int) -> bool:
        scales, units = operand(frame, 5, np.uint16), operand(frame, 6, np.float32)
        _task(frame, task, operand(frame, 1, np.int16), operand(frame, 3, lane_type), scales, units)
        return True

    return kernel


def _rounding_kernel(lane_type: Any) -> Callable[[int, int], bool]:
    def kernel(frame: int, task: int) -> bool:
        x, inputs, rows = operand(frame, 1, np.float32), size(frame, 1, 1), operand(frame, 2, np.int32)[0]
        rounded, units = result(frame, 0, np.int16), result(frame, 1, np.float32)
        code_type = operand(frame, 1, lane_type)  # only its dtype is used
        for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, rows)):
            peaks, nans = lanes.splat(1e-30), lanes.splat(0)
            for at in range(row * inputs, (row + 1) * inputs, WIDTH):
                values = lanes.load(x, at)
                peaks, nans = lanes.maximum(peaks, lanes.maximum(values, values * -1)), nans + values * 0
            units[row] = lanes.largest(peaks) / 32767 + lanes.total(nans)  # NaN if any input is not finite
            for at in range(row * inputs, (row + 1) * inputs, WIDTH):
                lanes.store_paired(rounded, at, lanes.load(x, at) * (1 / units[row]), code_type)
        return True

    return kernel


@compiled
def _task(frame: int, task: int, x: np.ndarray, weights: np.ndarray, scales: Any, units: Any) -> None:
    """Two panels of the result."""
    y, rows = result(frame, 0, np.float32), operand(frame, 2, np.int32)[0]
    inputs, panels, length = size(frame, 1, 1), size(frame, 3, 1), size(frame, 3, 2) * WIDTH
    groups, first = 0 if scales is None else size(frame, 5, 2), operand(frame, 4, np.int32)[0] * panels
    shape, outputs = (inputs, length, groups), panels * WIDTH
    if rows == 1:  # memory is the limit, and a core reads two distant streams faster than one
        pair = task, min(task + (panels + 1) // 2, panels - 1)
        starts = (first + pair[0]) * length, (first + pair[1]) * length
        scale_starts = (first + pair[0]) * groups * WIDTH, (first + pair[1]) * groups * WIDTH
        both = _multiply(x, (0,), weights, starts, scales, scale_starts, shape, (PREFETCH_DISTANCE, WIDTH))
        for n in range(2):
            _store(y, pair[n] * WIDTH, both[n], units, 0)
    else:
        pair, passes = (2 * task, min(2 * task + 1, panels - 1)), (rows + 3) // 4
        for panel in range(pair[0], pair[1] + 1):
            start, scale_start = ((first + panel) * length,), ((first + panel) * groups * WIDTH,)
            for row in range(0, rows, 4):
                # Each pass prefetches its share of the next panel: from this offset, with this stride.
                fetch = length + row // 4 * length // passes, -(-WIDTH // passes)
                a, b, c, d = row, min(row + 1, rows - 1), min(row + 2, rows - 1), min(row + 3, rows - 1)
                row_starts = a * inputs, b * inputs, c * inputs, d * inputs
                tile = _multiply(x, row_starts, weights, start, scales, scale_start, shape, fetch)
                for n in range(min(4, rows - row)):
                    _store(y, (row + n) * outputs + panel * WIDTH, tile[n], units, row + n)
    for row in range(rows, size(frame, 1, 0)):
        for panel in pair:
            lanes.store(y, row * outputs + panel * WIDTH, lanes.splat(0))


def _multiply(*arguments: Any) -> Any:
    """A tile of rows by panels. Numba chooses the body by whether there are scales."""


@overload(_multiply, strict=False, jit_options={"error_model": "numpy"})
def _choose(
    x: Any, rows: Any, weights: Any, panels: Any, scales: Any, scale_panels: Any, shape: Any, fetch: Any
) -> Any:
    return _multiply_codes if isinstance(scales, types.Array) else _multiply_floats


def _multiply_floats(
    x: Any, rows: Any, weights: Any, panels: Any, scales: Any, scale_panels: Any, shape: Any, fetch: Any
) -> Any:
    (ahead, stride), tile = fetch, lanes.float_tile(rows, panels)
    for column in range(shape[0]):
        lanes.prefetch(weights, panels, ahead + column * stride)
        tile = lanes.add_outer(tile, x, rows, column, weights, panels, column * WIDTH)
    return tile


def _multiply_codes(
    x: Any, rows: Any, weights: Any, panels: Any, scales: Any, scale_panels: Any, shape: Any, fetch: Any
) -> Any:
    (inputs, length, groups), (ahead, stride), tile = shape, fetch, lanes.float_tile(rows, panels)
    at, column, inputs_per_word = 0, 0, inputs * WIDTH // length
    for group in range(groups):
        lanes.prefetch(scales, scale_panels, (group + groups) * WIDTH)
        sums = lanes.word_tile(rows, panels)  # at most 128 × 128 × 32,767, which fits 32 bits
        for _ in range(length // WIDTH // groups):
            lanes.prefetch(weights, panels, ahead)
            sums = lanes.add_codes(sums, x, rows, column, weights, panels, at)
            column, at, ahead = column + inputs_per_word, at + WIDTH, ahead + stride
        tile = lanes.add_scaled(tile, sums, scales, scale_panels, group * WIDTH)
    return tile


@compiled
def _store(y: np.ndarray, at: int, sums: Any, units: Any, row: int) -> None:
    lanes.store(y, at, sums if units is None else sums * units[row])
