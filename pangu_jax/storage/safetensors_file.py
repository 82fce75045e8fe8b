"""Reads slices of a safetensors file. The library's own reader takes only local paths."""

import json
import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from etils import epath

from input_pipeline.io.errors import UserError

DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "I8": np.int8, "U8": np.uint8}


@dataclass(frozen=True)
class FileTensor:
    path: epath.Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        first, last, _ = (index[0] if index else slice(None)).indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        with self.path.open("rb") as file:
            file.seek(self.offset + first * row_bytes)
            values = np.frombuffer(file.read((last - first) * row_bytes), self.dtype)
        return values.reshape(last - first, *self.shape[1:])[:, *index[1:]]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[()], dtype, copy=copy)


def read_tensors(path: epath.Path) -> dict[str, FileTensor]:
    size = path.stat().length
    try:
        header, start = _header(path, size)
        header.pop("__metadata__", None)
        if (expected := start + max(entry["data_offsets"][1] for entry in header.values())) != size:
            raise UserError(f"{path} is truncated or damaged: it has {size:,} bytes of {expected:,}")
        return {
            name: FileTensor(
                path,
                start + entry["data_offsets"][0],
                tuple(entry["shape"]),
                np.dtype(DTYPES[entry["dtype"]]),
            )
            for name, entry in header.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} is truncated or damaged: its header cannot be read") from None


def read_metadata(path: epath.Path) -> dict[str, str]:
    """Of a file that `read_tensors` has accepted."""
    return _header(path, path.stat().length)[0].get("__metadata__", {})


def _header(path: epath.Path, size: int) -> tuple[Any, int]:
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        return json.loads(file.read(min(start, size) - 8)), start
