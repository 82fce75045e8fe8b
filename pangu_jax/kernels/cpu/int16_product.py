"""Matrix products in 16-bit integers: mixed precision for processors that have no bfloat16.

AVX2 multiplies and adds twice as many 16-bit integers a cycle as floats. Each run of 256 numbers along the
summed axis is scaled to a length of 32,767 and rounded. That is about as precise as float16, has the range of
float32, and cannot overflow: the dot product of two such runs is at most the product of their lengths.

Rounded operands are [runs, panels, 128, 16] words. A panel is sixteen rows or columns of the result, and a
word is two neighbours along the summed axis.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from pangu_jax.kernels.cpu import lanes
from pangu_jax.kernels.cpu.calls import launch_pooled, operand, result, size
from pangu_jax.kernels.cpu.compiling import inlined
from pangu_jax.kernels.cpu.lanes import WIDTH

RUN = 256
PANEL = RUN // 2 * WIDTH  # words
LENGTH = 32767
SHORTEST = 1e-17  # the length taken for a run whose squares are too small for float32
BLOCK = 8  # a task is this many panels each way: its sums and one run of its operands fit the L2 cache
ROUNDED_AT_ONCE = 16  # panels


def int16_product(a: Array, b: Array, a_axis: int, b_axis: int, dtype: DTypeLike = jnp.float32) -> Array:
    """Sums over one axis of each matrix, in float32."""
    (a_codes, a_units), (b_codes, b_units) = _rounded(a, a_axis), _rounded(b, b_axis)
    rows, columns = a_units.shape[1], b_units.shape[1]
    out = jax.ShapeDtypeStruct((rows * WIDTH, columns * WIDTH), jnp.float32)
    tasks, words = -(-rows // BLOCK) * -(-columns // BLOCK), np.array([-(-a.shape[a_axis] // 2)], np.int32)
    y = launch_pooled(_multiply, tasks, out, a_codes, a_units, b_codes, b_units, words)
    return y[: a.shape[1 - a_axis], : b.shape[1 - b_axis]].astype(dtype)


def _rounded(x: Array, axis: int) -> tuple[Array, Array]:
    """The codes, and the value of one unit in each run of each row or column."""
    x = jnp.pad(x.astype(jnp.float32), [(0, -n % WIDTH) for n in x.shape])
    runs, panels = -(-x.shape[axis] // RUN), x.shape[1 - axis] // WIDTH
    codes = jax.ShapeDtypeStruct((runs, panels, RUN // 2, WIDTH), jnp.int32)
    units = jax.ShapeDtypeStruct((runs, panels, WIDTH), jnp.float32)
    if axis == 0:
        return launch_pooled(_round_columns, runs * -(-panels // ROUNDED_AT_ONCE), (codes, units), x)
    return launch_pooled(_round_rows, panels, (codes, units), x)


def _round_columns(frame: int, task: int) -> bool:
    x, codes, units = operand(frame, 1, np.float32), result(frame, 0, np.int32), result(frame, 1, np.float32)
    width, panels = size(frame, 1, 1), size(frame, 1, 1) // WIDTH
    run, group = divmod(task, -(-panels // ROUNDED_AT_ONCE))
    first, count = group * ROUNDED_AT_ONCE, min(ROUNDED_AT_ONCE, panels - group * ROUNDED_AT_ONCE)
    depth = min(RUN, size(frame, 1, 0) - run * RUN)
    # Rows of a power-of-two width share a few cache sets, so they are read once, into panels.
    copy, stride = np.empty(count * (RUN + 1) * WIDTH, np.float32), (RUN + 1) * WIDTH
    for k in range(depth):
        at = (run * RUN + k) * width + first * WIDTH
        for p in range(count):
            lanes.prefetch(x, (at + p * WIDTH,), 2 * width)
            lanes.store(copy, p * stride + k * WIDTH, lanes.load(x, at + p * WIDTH))
    for p in range(count):
        even = odd = lanes.splat(0)
        for at in range(p * stride, p * stride + depth * WIDTH, 2 * WIDTH):
            low, high = lanes.load(copy, at), lanes.load(copy, at + WIDTH)
            even, odd = even + low * low, odd + high * high
        unit, panel = (lanes.sqrt(even + odd) + SHORTEST) * (1 / LENGTH), run * panels + first + p
        lanes.store(units, panel * WIDTH, unit)
        per_unit = lanes.splat(1) / unit
        for word in range(depth // 2):
            at = p * stride + 2 * word * WIDTH
            low, high = lanes.load(copy, at) * per_unit, lanes.load(copy, at + WIDTH) * per_unit
            lanes.store_halves(codes, panel * PANEL + word * WIDTH, low, high)
    return True


def _round_rows(frame: int, panel: int) -> bool:
    x, codes, units = operand(frame, 1, np.float32), result(frame, 0, np.int32), result(frame, 1, np.float32)
    width, panels = size(frame, 1, 1), size(frame, 1, 0) // WIDTH
    per_unit = np.empty(WIDTH, np.float32)
    for run in range(-(-width // RUN)):
        first, depth = panel * WIDTH * width + run * RUN, min(RUN, width - run * RUN)
        place = run * panels + panel
        for row in range(WIDTH):
            squares = lanes.splat(0)
            for at in range(first + row * width, first + row * width + depth, WIDTH):
                lanes.prefetch(x, (at,), 2 * width if row < WIDTH - 2 else RUN - (WIDTH - 2) * width)
                values = lanes.load(x, at)
                squares = squares + values * values
            units[place * WIDTH + row] = (np.sqrt(lanes.total(squares)) + SHORTEST) / LENGTH
            per_unit[row] = 1 / units[place * WIDTH + row]
        for row in range(0, WIDTH, 8):
            for k in range(0, depth, WIDTH):
                at, to = first + row * width + k, place * PANEL + k // 2 * WIDTH + row
                lanes.store_columns(codes, to, x, at, width, per_unit, row)
    return True


def _multiply(frame: int, task: int) -> bool:
    a, a_units = operand(frame, 1, np.int32), operand(frame, 2, np.float32)
    b, b_units = operand(frame, 3, np.int32), operand(frame, 4, np.float32)
    runs, a_panels, b_panels = size(frame, 1, 0), size(frame, 1, 1), size(frame, 3, 1)
    y, words = result(frame, 0, np.float32), operand(frame, 5, np.int32)[0]
    down, across = divmod(task, -(-b_panels // BLOCK))
    top, left = down * BLOCK, across * BLOCK
    height, width = min(BLOCK, a_panels - top), min(BLOCK, b_panels - left)
    sums, share = np.zeros(height * width * WIDTH * WIDTH, np.float32), PANEL // BLOCK
    for run in range(runs):
        depth = min(RUN // 2, words - run * RUN // 2)
        for i in range(height):
            for j in range(width):
                p, q, tile = run * a_panels + top + i, run * b_panels + left + j, (i * width + j) * WIDTH**2
                corner = (top + i) * WIDTH * b_panels * WIDTH + (left + j) * WIDTH
                operands = a, a_units, p, b, b_units, q, depth
                # A tile prefetches its share of what the next run reads or, in the last, what it will write.
                for line in range(WIDTH):
                    if run + 1 < runs:
                        lanes.prefetch(a, ((p + a_panels) * PANEL,), j * share + line * WIDTH)
                        lanes.prefetch(b, ((q + b_panels) * PANEL,), i * share + line * WIDTH)
                    else:
                        lanes.prefetch(y, (corner,), line * b_panels * WIDTH)
                _add_rows(sums, tile, operands, (0, 1, 2, 3, 4, 5))
                _add_rows(sums, tile, operands, (6, 7, 8, 9, 10))
                _add_rows(sums, tile, operands, (11, 12, 13, 14, 15))
                if run + 1 == runs:
                    for row in range(WIDTH):
                        lanes.store(y, corner + row * b_panels * WIDTH, lanes.load(sums, tile + row * WIDTH))
    return True


@inlined
def _add_rows(sums: np.ndarray, at: int, operands: Any, rows: Any) -> None:
    """As many rows of a tile as have room in AVX2's sixteen registers."""
    a, a_units, p, b, b_units, q, depth = operands
    tile = lanes.word_tile(rows, (0,))
    for word in range(0, depth * WIDTH, WIDTH):
        tile = lanes.add_pairs(tile, a, rows, p * PANEL + word, b, q * PANEL + word)
    lanes.add_to(sums, at, tile, rows, a_units, p * WIDTH, lanes.load(b_units, q * WIDTH))
