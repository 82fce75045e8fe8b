"""Tensors whose shape is known but whose values stay on disk until they are asked for."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from input_pipeline.io.errors import UserError

Shape = tuple[int, ...]

NAMES_SHOWN = 5
TRANSPOSE_ROWS = 64


@dataclass(frozen=True)
class LazyTensor:
    shape: Shape
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    read_rows: Callable[[int, int], np.ndarray] | None = None  # where the source can read less than all

    @classmethod
    def of(cls, source: Any) -> "LazyTensor":
        """From anything that has a shape and a dtype, and that NumPy can read."""
        return cls(tuple(source.shape), np.dtype(source.dtype), lambda: np.asarray(source))

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        if not (index and self.read_rows):
            return self.read()[index]
        start, stop, step = index[0].indices(self.shape[0])
        return self.read_rows(start, stop)[::step, *index[1:]]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)

    def transposed(self) -> "LazyTensor":
        return LazyTensor(self.shape[::-1], self.dtype, lambda: transpose(self.read()))

    def as_float32(self) -> "LazyTensor":
        return LazyTensor(self.shape, np.dtype(np.float32), lambda: np.asarray(self.read(), np.float32))

    def first_rows(self, count: int) -> "LazyTensor":
        return LazyTensor((count, *self.shape[1:]), self.dtype, lambda: self[:count,])


def transpose(matrix: np.ndarray) -> np.ndarray:
    """A contiguous transpose, in bands that stay in the processor's cache."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), TRANSPOSE_ROWS):
        band = slice(start, start + TRANSPOSE_ROWS)
        result[:, band] = matrix[band].T
    return result


def require_names(found: Iterable[str], expected: Iterable[str], source: object) -> None:
    """Refuse a missing or leftover tensor."""
    found, expected = set(found), set(expected)
    faults = []
    if expected - found:
        faults.append(f"lacks {listed(sorted(expected - found))}")
    if found - expected:
        faults.append(f"holds {listed(sorted(found - expected))}, which the model has no place for")
    if faults:
        raise UserError(f"{source} {'; and '.join(faults)}")


def require_shapes(tensors: Mapping[str, Any], shapes: Mapping[str, Shape], source: object) -> None:
    require_names(tensors, shapes, source)
    for name, shape in shapes.items():
        if tuple(tensors[name].shape) != shape:
            raise UserError(
                f"{source}: {name} has shape {list(tensors[name].shape)}, where {list(shape)} is expected"
            )


def listed(items: Iterable[object]) -> str:
    names = [str(item) for item in items]
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more
