"""Sixteen numbers in vector registers, as a type that Numba code can use.

Arrays are addressed by flat offsets. Numba has no 16-bit floats, so a uint16 array stands for bfloat16 and
an int16 array of weights for float16.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, overload, register_model

from pangu_jax.kernels.cpu.memory import intrinsic

WIDTH = 16
F32, I32, I16 = ir.FloatType(), ir.IntType(32), ir.IntType(16)
FLOATS, WORDS, SHORTS = ir.VectorType(F32, WIDTH), ir.VectorType(I32, WIDTH), ir.VectorType(I16, 2 * WIDTH)

_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
HAS_AVX2, LACKS_HALVES = "+avx2" in _FEATURES, _TRIPLE.startswith("x86") and "+f16c" not in _FEATURES
binding.initialize_native_asmparser()  # for `_add_pair_products`


class Lanes(types.Type):
    def __init__(self, vector: ir.VectorType) -> None:
        self.vector = vector
        super().__init__(f"Lanes({vector})")


@register_model(Lanes)
class _InRegisters(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, kind.vector)


floats, words = Lanes(FLOATS), Lanes(WORDS)


def _emits(result: Any, arguments: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """What `intrinsic` wants back. `emit` gets the builder and the arguments, with arrays as pointers."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        def unwrap(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.Array):
                return context.make_array(kind)(context, builder, value).data
            return cgutils.unpack_tuple(builder, value) if isinstance(kind, types.UniTuple) else value

        out = emit(builder, *map(unwrap, arguments, values))
        if result == types.void:
            return context.get_dummy_value()
        return cgutils.pack_array(builder, out) if isinstance(result, types.UniTuple) else out

    return result(*arguments), generate


def _call(b: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), values)


def _at(b: Any, data: Any, offset: Any, kind: Any) -> Any:
    return b.bitcast(b.gep(data, [offset], inbounds=True), kind.as_pointer())


def _shuffle(b: Any, first: Any, order: Any, second: Any = None) -> Any:
    return b.shuffle_vector(first, second or first, ir.VectorType(I32, len(order))(list(order)))


def _splat(b: Any, value: Any) -> Any:
    return _shuffle(b, b.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0)), [0] * WIDTH)


def _multiply_add(b: Any, x: Any, y: Any, z: Any) -> Any:
    return _call(b, "llvm.fmuladd.v16f32", FLOATS, x, y, z)


def _add_pair_products(b: Any, sums: Any, x: Any, y: Any) -> Any:
    """Each 32-bit lane of `x` and `y` holds two 16-bit numbers; this adds both of their products."""
    if HAS_AVX2:  # spelled out, because LLVM reorders these sums until they no longer fit the registers
        half = ir.VectorType(I32, WIDTH // 2)
        signature = ir.FunctionType(ir.LiteralStructType([half, half]), [half] * 3)
        code = ir.InlineAsm(
            signature, "vpmaddwd $3, $4, $1; vpaddd $1, $0, $0", "=x,=&x,0,x,x", side_effect=True
        )
        low, high = (
            b.extract_value(
                b.call(code, [_shuffle(b, b.bitcast(each, WORDS), part) for each in (sums, x, y)]), 0
            )
            for part in (range(WIDTH // 2), range(WIDTH // 2, WIDTH))
        )
        return _shuffle(b, low, range(WIDTH), high)
    products = b.mul(*(b.sext(b.bitcast(each, SHORTS), ir.VectorType(I32, 2 * WIDTH)) for each in (x, y)))
    return b.add(sums, b.add(*(_shuffle(b, products, range(first, 2 * WIDTH, 2)) for first in (0, 1))))


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return _emits(floats, (types.float32,), _splat)


def _load(b: Any, array: Any, data: Any, offset: Any) -> Any:
    raw = b.load(_at(b, data, offset, ir.VectorType(data.type.pointee, WIDTH)), align=1)
    if array.dtype == types.uint16:
        return b.bitcast(b.shl(b.zext(raw, WORDS), WORDS(16)), FLOATS)
    if array.dtype == types.int16 and LACKS_HALVES:  # move the bits into place, then mend the exponent
        bits = b.and_(b.shl(b.sext(raw, WORDS), WORDS(13)), WORDS(0x8FFFFFFF))
        return b.fmul(b.bitcast(bits, FLOATS), FLOATS(2.0**112))
    if array.dtype == types.int16:
        return b.fpext(b.bitcast(raw, ir.VectorType(ir.HalfType(), WIDTH)), FLOATS)
    return raw


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """Floats of any width, as float32."""
    return _emits(floats, (array, types.int64), lambda b, data, offset: _load(b, array, data, offset))


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def emit(b: Any, data: Any, offset: Any, value: Any) -> None:
        b.store(value, _at(b, data, offset, FLOATS), align=1)

    return _emits(types.void, (array, types.int64, floats), emit)


@intrinsic
def prefetch(_: Any, array: Any, starts: Any, offset: Any) -> Any:
    """At `offset` from each of a tuple of starts. Harmless past the array's end."""

    def emit(b: Any, data: Any, starts: Any, offset: Any) -> None:
        for start in starts:
            address = b.bitcast(b.gep(b.gep(data, [start]), [offset]), cgutils.voidptr_t)
            _call(b, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))

    return _emits(types.void, (array, starts, types.int64), emit)


def _lanewise(python_operator: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, x: Any, y: Any) -> Any:
        def emit(b: Any, x: Any, y: Any) -> Any:
            return getattr(b, instruction)(x, y if y.type == FLOATS else _splat(b, y))

        return _emits(floats, (floats, y if y == floats else types.float32), emit)

    overload(python_operator, strict=False)(lambda x, y: (lambda x, y: apply(x, y)) if x == floats else None)


_lanewise(operator.add, "fadd")
_lanewise(operator.sub, "fsub")
_lanewise(operator.mul, "fmul")
_lanewise(operator.truediv, "fdiv")


@intrinsic
def log2(_: Any, x: Any) -> Any:
    return _emits(floats, (floats,), lambda b, x: _call(b, "llvm.log2.v16f32", FLOATS, x))


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    return _emits(floats, (floats,), lambda b, x: _call(b, "llvm.sqrt.v16f32", FLOATS, x))


@intrinsic
def maximum(_: Any, x: Any, y: Any) -> Any:
    """`y` where either is not a number."""
    return _emits(floats, (floats, floats), lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@intrinsic
def largest(_: Any, x: Any) -> Any:
    return _emits(types.float32, (floats,), lambda b, x: _call(b, "llvm.vector.reduce.fmax.v16f32", F32, x))


@intrinsic
def total(_: Any, x: Any) -> Any:
    def emit(b: Any, x: Any) -> Any:
        for half in (8, 4, 2, 1):
            x = b.fadd(_shuffle(b, x, range(half)), _shuffle(b, x, range(half, 2 * half)))
        return b.extract_element(x, I32(0))

    return _emits(types.float32, (floats,), emit)


@intrinsic
def exp2(_: Any, x: Any) -> Any:
    """2 to the x, for x <= 0; exactly 0 below -60, so that no product with it is a slow subnormal."""

    def emit(b: Any, x: Any) -> Any:
        whole = _call(b, "llvm.rint.v16f32", FLOATS, x)
        fraction, series = b.fmul(b.fsub(x, whole), FLOATS(0.6931471805599453)), FLOATS(1 / 720)
        for factorial in (120, 24, 6, 2, 1, 1):
            series = _multiply_add(b, series, fraction, FLOATS(1 / factorial))
        power = b.bitcast(b.shl(b.add(b.fptosi(whole, WORDS), WORDS(127)), WORDS(23)), FLOATS)
        return b.select(b.fcmp_ordered("<", x, FLOATS(-60)), FLOATS(0), b.fmul(series, power))

    return _emits(floats, (floats,), emit)


# A tile is a tuple of lanes, one for each pair of a few rows of numbers and a few panels of lanes.
# `rows` and `panels` are tuples of the offsets at which those start.


@intrinsic
def float_tile(_: Any, rows: Any, panels: Any) -> Any:
    count = len(rows) * len(panels)
    return _emits(types.UniTuple(floats, count), (rows, panels), lambda *_: [FLOATS(0)] * count)


@intrinsic
def word_tile(_: Any, rows: Any, panels: Any) -> Any:
    count = len(rows) * len(panels)
    return _emits(types.UniTuple(words, count), (rows, panels), lambda *_: [WORDS(0)] * count)


@intrinsic
def add_outer(_: Any, tile: Any, x: Any, rows: Any, column: Any, weights: Any, panels: Any, at: Any) -> Any:
    """Adds `x[row + column] * load(weights, panel + at)`."""

    def emit(b: Any, tile: Any, x: Any, rows: Any, column: Any, data: Any, panels: Any, at: Any) -> Any:
        factors = [_load(b, weights, b.gep(data, [panel]), at) for panel in panels]
        numbers = [_splat(b, b.load(_at(b, b.gep(x, [row]), column, F32))) for row in rows]
        pairs = itertools.product(numbers, factors)
        return [_multiply_add(b, *pair, sums) for pair, sums in zip(pairs, tile, strict=True)]

    return _emits(tile, (tile, x, rows, types.int64, weights, panels, types.int64), emit)


@intrinsic
def add_codes(_: Any, tile: Any, x: Any, rows: Any, column: Any, codes: Any, panels: Any, at: Any) -> Any:
    """Adds the dot products of the int16 inputs from `x[row + column]` with sixteen words of codes.

    An int32 word holds four int8 codes and a uint32 word eight int4 codes. Shifts pair the code at place j
    of its low half with that of its high half, so the inputs are in the order that `store_paired` gives.
    """
    bits = _bits(codes)

    def emit(b: Any, tile: Any, x: Any, rows: Any, column: Any, data: Any, panels: Any, at: Any) -> Any:
        packed = [b.load(_at(b, b.gep(data, [panel]), at, SHORTS), align=1) for panel in panels]
        if bits == 4:  # from code + 8 to two's complement
            packed = [b.xor(each, SHORTS(0x8888)) for each in packed]
        for place in range(16 // bits):
            left, right = SHORTS(16 - bits * (place + 1)), SHORTS(16 - bits)
            factors, sums, tile = [b.ashr(b.shl(each, left), right) for each in packed], iter(tile), []
            for row in rows:
                pair = _at(b, b.gep(x, [row]), b.add(column, column.type(2 * place)), I32)
                inputs = _splat(b, b.load(pair, align=2))
                tile += [_add_pair_products(b, next(sums), inputs, each) for each in factors]
        return tile

    return _emits(tile, (tile, x, rows, types.int64, codes, panels, types.int64), emit)


@intrinsic
def store_paired(_: Any, array: Any, offset: Any, value: Any, codes: Any) -> Any:
    """Rounds to int16, in the order that `add_codes` wants for that kind of codes."""
    half = 16 // _bits(codes)
    order = [
        word + place + side
        for word in range(0, WIDTH, 2 * half)
        for place in range(half)
        for side in (0, half)
    ]

    def emit(b: Any, data: Any, offset: Any, value: Any, _: Any) -> None:
        kind = ir.VectorType(I16, WIDTH)
        rounded = b.trunc(b.fptosi(_call(b, "llvm.rint.v16f32", FLOATS, value), WORDS), kind)
        b.store(_shuffle(b, rounded, order), _at(b, data, offset, kind), align=1)

    return _emits(types.void, (array, types.int64, floats, codes), emit)


@intrinsic
def add_scaled(_: Any, tile: Any, whole_numbers: Any, scales: Any, panels: Any, at: Any) -> Any:
    """Adds a tile of whole numbers times `load(scales, panel + at)`."""

    def emit(b: Any, tile: Any, whole_numbers: Any, data: Any, panels: Any, at: Any) -> Any:
        factors = itertools.cycle([_load(b, scales, b.gep(data, [panel]), at) for panel in panels])
        pairs = zip(whole_numbers, tile, strict=True)
        return [_multiply_add(b, b.sitofp(x, FLOATS), next(factors), sums) for x, sums in pairs]

    return _emits(tile, (tile, whole_numbers, scales, panels, types.int64), emit)


def _round_to_shorts(b: Any, x: Any) -> Any:
    """As 32-bit lanes. Adding 1.5 × 2²³ leaves the nearest whole number in a float's low bits."""
    return b.bitcast(b.fadd(x, FLOATS(1.5 * 2**23)), WORDS)


@intrinsic
def store_halves(_: Any, array: Any, offset: Any, low: Any, high: Any) -> Any:
    """Rounds two sets of lanes to int16, as the two halves of sixteen words."""

    def emit(b: Any, data: Any, offset: Any, low: Any, high: Any) -> None:
        halves = b.and_(_round_to_shorts(b, low), WORDS(0xFFFF)), b.shl(_round_to_shorts(b, high), WORDS(16))
        b.store(b.or_(*halves), _at(b, data, offset, WORDS), align=1)

    return _emits(types.void, (array, types.int64, floats, floats), emit)


@intrinsic
def store_columns(_: Any, array: Any, to: Any, x: Any, at: Any, stride: Any, factors: Any, first: Any) -> Any:
    """Scales and rounds eight rows of sixteen floats. Word w of row r goes to `array[to + 16 * w + r]`."""
    eight, number = ir.VectorType(I32, 8), types.int64

    def emit(b: Any, data: Any, to: Any, x: Any, at: Any, stride: Any, factors: Any, first: Any) -> None:
        rows = []
        for row in map(to.type, range(8)):
            values = b.load(_at(b, x, b.add(at, b.mul(row, stride)), FLOATS), align=1)
            scaled = b.fmul(values, _splat(b, b.load(_at(b, factors, b.add(first, row), F32))))
            rows.append(b.bitcast(b.trunc(_round_to_shorts(b, scaled), ir.VectorType(I16, WIDTH)), eight))
        for bit in (1, 2, 4):  # each round swaps one bit of the row's number with that bit of the word's
            low = [8 + w - bit if w & bit else w for w in range(8)]
            high = [w + bit for w in low]
            rows = [_shuffle(b, rows[r & ~bit], high if r & bit else low, rows[r | bit]) for r in range(8)]
        for word, column in enumerate(rows):
            b.store(column, _at(b, data, b.add(to, to.type(word * WIDTH)), eight), align=1)

    return _emits(types.void, (array, number, x, number, number, factors, number), emit)


@intrinsic
def add_pairs(_: Any, tile: Any, x: Any, rows: Any, column: Any, y: Any, at: Any) -> Any:
    """Adds the products of the two int16 in the word `x[row + column]` with those in sixteen words of `y`."""

    def emit(b: Any, tile: Any, x: Any, rows: Any, column: Any, y: Any, at: Any) -> Any:
        factors, x = b.load(_at(b, y, at, WORDS), align=1), b.gep(x, [column])
        return [
            _add_pair_products(b, sums, _splat(b, b.load(_at(b, x, row, I32))), factors)
            for row, sums in zip(rows, tile, strict=True)
        ]

    return _emits(tile, (tile, x, rows, types.int64, y, types.int64), emit)


@intrinsic
def add_to(_: Any, array: Any, at: Any, tile: Any, rows: Any, units: Any, first: Any, across: Any) -> Any:
    """Adds a tile of whole numbers, times `units[first + row] * across`, to `array[at + 16 * row]`."""

    def emit(b: Any, data: Any, at: Any, tile: Any, rows: Any, units: Any, first: Any, across: Any) -> None:
        for row, whole in zip(rows, tile, strict=True):
            unit = _splat(b, b.load(_at(b, units, b.add(first, row), F32)))
            place = _at(b, data, b.add(at, b.mul(row, row.type(WIDTH))), FLOATS)
            scaled = b.fmul(b.sitofp(whole, FLOATS), across)
            b.store(_multiply_add(b, scaled, unit, b.load(place, align=1)), place, align=1)

    return _emits(types.void, (array, types.int64, tile, rows, units, types.int64, floats), emit)


def _bits(codes: Any) -> int:
    return 8 if codes.dtype == types.int32 else 4
