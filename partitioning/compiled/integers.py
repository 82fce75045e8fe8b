"""The integers that steer a program on one chip: its loops' conditions and its branches' indices.

A value is worked out only when it is asked for, from constants and the chip's own number.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from partitioning.compiled.hlo import Computation, Instruction, Module, numbers

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": lambda a, b: (a - np.fmod(a, b)) // b,  # towards zero
    "remainder": np.fmod,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "negate": np.negative,
    "sign": np.sign,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.logical_not,
    "shift-left": np.left_shift,
    "shift-right-logical": np.right_shift,
    "select": np.where,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "convert": lambda x: x.astype(np.int64),
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}

Lazy = Callable[[], Any]  # gives an array, or for a tuple a list of `Lazy`


class DependsOnDataError(Exception):
    """The value follows from the step's rows or weights, which a replay does not have."""


def unknown() -> Any:
    raise DependsOnDataError


class Frame:
    """One run of a computation."""

    def __init__(self, module: Module, computation: Computation, chip: int, arguments: list[Lazy]) -> None:
        self.module, self.computation, self.chip, self.arguments = module, computation, chip, arguments
        self.outputs: dict[str, Lazy] = {}  # of the loops and conditionals that have run
        self._values: dict[str, Any] = {}

    def call(self, callee: str, *arguments: Lazy) -> "Frame":
        return Frame(self.module, self.module.computations[callee], self.chip, list(arguments))

    def lazy(self, name: str) -> Lazy:
        return lambda: self.value(name)

    def result(self) -> Any:
        return self.value(self.computation.root.name)

    def value(self, name: str) -> Any:
        if name not in self._values:
            self._values[name] = self._evaluate(self.computation.instructions[name])
        return self._values[name]

    def _evaluate(self, x: Instruction) -> Any:
        match x.opcode:
            case "parameter":
                return self.arguments[int(x.arguments)]() if self.arguments else unknown()
            case "tuple":
                return list(map(self._element, x.operands))
            case "get-tuple-element":
                return self._element(x.name)()
            case "while" | "conditional" | "call":
                return self.outputs.get(x.name, unknown)()
            case "fusion" | "fusion-start" | "async-start":
                return self.call(self.module.callees(x)[0], *map(self.lazy, x.operands)).result()
            case "copy" | "opt-barrier" | "copy-start" | "copy-done" | "fusion-done" | "async-done":
                return self.value(x.operands[0])
            case "partition-id":
                return np.int64(self.chip)
        if not x.results[0].dtype.startswith(("s", "u", "pred")):
            unknown()
        return self._array(x, x.results[0].shape, *map(self.value, x.operands))

    def _element(self, name: str) -> Lazy:
        """What a loop only hands on stays the same object, so that no chain grows with the iterations."""
        x = self.computation.instructions[name]
        if x.type.startswith(("f", "bf")):
            return unknown
        if x.opcode != "get-tuple-element":
            return self.lazy(name)
        try:
            return self.value(x.operands[0])[int(x.attribute("index"))]
        except DependsOnDataError:
            return unknown

    def _array(self, x: Instruction, shape: tuple[int, ...], *operands: Any) -> Any:
        if function := ELEMENTWISE.get(x.attribute("direction") if x.opcode == "compare" else x.opcode):
            return function(*operands)
        axes = numbers(x.attribute("dimensions"))
        match x.opcode:
            case "constant":
                text = x.arguments.replace("true", "1").replace("false", "0")
                values = numbers(" ".join(part.rpartition("*/")[2] for part in text.split("/*")))
                return np.reshape(values, shape) if len(values) == math.prod(shape) else unknown()
            case "iota":
                return np.indices(shape)[int(x.attribute("iota_dimension"))]
            case "reshape":
                return np.reshape(operands[0], shape)
            case "bitcast":  # the same numbers in the order of memory
                source, target = (
                    self.computation.operands(x)[0].results[0].layout[::-1],
                    x.results[0].layout[::-1],
                )
                in_memory = np.transpose(operands[0], source).reshape([shape[axis] for axis in target])
                return in_memory.transpose(np.argsort(target)) if target else in_memory
            case "transpose":
                return np.transpose(operands[0], axes)
            case "broadcast":
                return np.broadcast_to(
                    np.reshape(operands[0], [n if i in axes else 1 for i, n in enumerate(shape)]), shape
                )
            case "concatenate":
                return np.concatenate(operands, axes[0])
            case "pad":
                widths = [numbers(part)[:2] for part in x.attribute("padding").split("x")]
                return np.pad(operands[0], widths, constant_values=operands[1])
            case "slice":
                return operands[0][tuple(slice(*numbers(part)) for part in x.attribute("slice").split(","))]
            case "dynamic-slice":
                return _window(operands[0], operands[1:], shape)
            case "gather":  # as XLA simplifies it: a row of indices for each slice
                array, corners = operands[0], np.zeros((len(operands[1]), operands[0].ndim), int)
                corners[:, numbers(x.attribute("start_index_map"))] = operands[1].reshape(len(corners), -1)
                sizes = numbers(x.attribute("slice_sizes"))
                return np.reshape([_window(array, corner, sizes) for corner in corners], shape)
        raise NotImplementedError(f"a replay cannot work out {x.opcode}, in {x.name}")


def _window(array: np.ndarray, corner: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Moved inside the array, if need be."""
    starts = (min(max(int(at), 0), size - n) for at, size, n in zip(corner, array.shape, shape, strict=True))
    return array[tuple(slice(at, at + n) for at, n in zip(starts, shape, strict=True))]
