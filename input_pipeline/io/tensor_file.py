"""Safetensors files, read and written a tensor at a time.

The library's own reader takes only local paths, and its writer needs every tensor in memory at once.
"""

import io
import json
import math
import struct
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np
from etils import epath

from input_pipeline.io.errors import UserError
from input_pipeline.io.files import is_remote
from input_pipeline.io.object_store import client_for
from input_pipeline.io.tensors import LazyTensor, Shape

DTYPE_NAMES = {
    np.dtype(ml_dtypes.bfloat16): "BF16",
    np.dtype(bool): "BOOL",
    **{np.dtype(f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{np.dtype(f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class Entry(NamedTuple):
    shape: Shape
    dtype: np.dtype
    spans: tuple[tuple[int, int], ...]  # of bytes, each an offset and a length; safetensors has just one


class TensorFile:
    """Opening reads only the header. Another format overrides `kind` and `_index`."""

    kind = "safetensors file"

    def __init__(self, path: epath.Path) -> None:
        self.path = path
        self.metadata: dict[str, str] = {}
        size = path.stat().length
        try:
            with self._open() as file:
                self.entries = self._index(file, size)
            for name, (shape, dtype, spans) in self.entries.items():
                if sum(n for _, n in spans) != math.prod(shape) * dtype.itemsize or sum(spans[-1]) > size:
                    raise ValueError(f"it does not hold all of {name}")
        except (ValueError, IndexError, KeyError, TypeError, AttributeError, struct.error) as error:
            raise UserError(f"{path} is truncated, damaged or not a {self.kind} ({error})") from None

    def tensors(self) -> dict[str, LazyTensor]:
        return {
            name: LazyTensor(shape, dtype, partial(self.read, name), partial(self._read_rows, name))
            for name, (shape, dtype, _) in self.entries.items()
        }

    def read(self, name: str) -> np.ndarray:
        return self.read_into(name, np.empty(*self.entries[name][:2]))

    def read_into(self, name: str, target: np.ndarray, skipped_bytes: int = 0) -> np.ndarray:
        if not target.flags.c_contiguous:
            target[...] = self.read_into(name, np.empty(target.shape, target.dtype), skipped_bytes)
            return target
        rest = target.reshape(-1).view(np.uint8).data
        with self._open() as file:
            for offset, length in self.entries[name].spans:
                file.seek(offset + min(skipped_bytes, length))
                length, skipped_bytes = length - skipped_bytes, max(skipped_bytes - length, 0)
                while length > 0 and len(rest):  # one call reads at most 2 GiB
                    if not (count := file.readinto(rest[:length])):
                        raise UserError(f"{self.path} is truncated: it does not hold all of {name}")
                    rest, length = rest[count:], length - count
        return target

    def _open(self) -> Any:
        """Unbuffered: importing 512 rank files takes 400,000 small reads, and a store reads 50 MB ahead."""
        if is_remote(self.path):
            return client_for(self.path).open(str(self.path), "rb", cache_type="none")
        return io.FileIO(self.path)

    def _read_rows(self, name: str, start: int, stop: int) -> np.ndarray:
        (_, *row), dtype, _ = self.entries[name]
        rows = np.empty((max(stop - start, 0), *row), dtype)
        return self.read_into(name, rows, start * math.prod(row) * dtype.itemsize)

    def _index(self, file: IO[bytes], size: int) -> dict[str, Entry]:
        (header_bytes,) = struct.unpack("<Q", file.read(8))
        if header_bytes > min(size - 8, MAX_HEADER_BYTES):
            raise ValueError("its header is cut short")
        header = json.loads(file.read(header_bytes))
        self.metadata = header.pop("__metadata__", None) or {}
        entries, expected = {}, 8 + header_bytes
        for name, item in header.items():
            start, end = item["data_offsets"]
            span = (8 + header_bytes + start, end - start)
            entries[name] = Entry(tuple(item["shape"]), DTYPES[item["dtype"]], (span,))
            expected = max(expected, sum(span))
        if size != expected:
            raise ValueError(f"it has {size:,} bytes of {expected:,}")
        return entries


class SafetensorsWriter:
    """Takes the declared tensors in order. It holds no file open, so thousands can be filled side by side."""

    def __init__(
        self, path: Path, declared: Mapping[str, tuple[Shape, np.dtype]], metadata: Mapping[str, str]
    ) -> None:
        header: dict[str, object] = {"__metadata__": dict(metadata)}
        end = 0
        for name, (shape, dtype) in declared.items():
            start, end = end, end + math.prod(shape) * dtype.itemsize
            header[name] = {"dtype": DTYPE_NAMES[dtype], "shape": shape, "data_offsets": (start, end)}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(struct.pack("<Q", len(text)) + text)
        self._path = path
        self._awaited = iter(declared.items())

    def append(self, name: str, array: np.ndarray) -> None:
        if (awaited := next(self._awaited)) != (name, (array.shape, array.dtype)):
            raise UserError(f"{name} is {array.dtype}{list(array.shape)}, but {self._path} awaits {awaited}")
        with self._path.open("ab") as file:
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def write_safetensors(path: Path, tensors: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """From arrays or lazy tensors."""
    writer = SafetensorsWriter(path, {name: (x.shape, x.dtype) for name, x in tensors.items()}, metadata)
    for name, tensor in tensors.items():
        writer.append(name, np.asarray(tensor))
