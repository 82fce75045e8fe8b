"""Weight files, a tensor at a time: MindSpore's `.ckpt` to read, and safetensors both ways."""

import json
import math
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
from etils import epath

from ascend_bridge import wire
from ascend_bridge.runner.layout import Shape
from ascend_bridge.tensors import LazyTensor
from input_pipeline.io.errors import UserError

SUFFIXES = (".ckpt", ".safetensors")
TYPES = (  # in a .ckpt, in safetensors, in NumPy
    ("Float64", "F64", "float64"),
    ("Float32", "F32", "float32"),
    ("Float16", "F16", "float16"),
    ("BFloat16", "BF16", ml_dtypes.bfloat16),
    *((f"Int{bits}", f"I{bits}", f"int{bits}") for bits in (8, 16, 32, 64)),
    *((f"UInt{bits}", f"U{bits}", f"uint{bits}") for bits in (8, 16, 32, 64)),
    ("Bool", "BOOL", "bool"),
)
DTYPES = {name: np.dtype(dtype) for *names, dtype in TYPES for name in names}
SAFETENSORS_NAMES = {np.dtype(dtype): name for _, name, dtype in TYPES}
CRC_MARK, CRC_TRAILER_BYTES = b"crc_num", 17
CKPT_HEADER_BYTES = 512  # enough for an entry's name, shape and type
MAX_SAFETENSORS_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True, slots=True)
class Entry:
    shape: Shape
    dtype: np.dtype
    spans: tuple[tuple[int, int], ...]  # offset and length; a .ckpt cuts a tensor over 512 MiB into several

    @property
    def is_whole(self) -> bool:
        return sum(length for _, length in self.spans) == math.prod(self.shape) * self.dtype.itemsize


class TensorFile:
    """Opening reads only the headers."""

    def __init__(self, path: epath.Path) -> None:
        self.path = path
        # A release takes 400,000 small reads, so local files go without a buffer.
        self._open: Any = (
            partial(path.open, "rb") if "://" in str(path) else partial(open, str(path), "rb", buffering=0)
        )
        size = path.stat().length
        is_safetensors = path.suffix == ".safetensors"
        try:
            with self._open() as file:
                self.entries = (_index_safetensors if is_safetensors else _index_ckpt)(file, size)
        except (ValueError, IndexError, KeyError, TypeError, AttributeError, struct.error) as error:
            kind = "safetensors file" if is_safetensors else "MindSpore checkpoint"
            raise UserError(f"{path} is truncated, damaged or not a {kind} ({error})") from None
        for name, entry in self.entries.items():
            if not entry.is_whole or sum(entry.spans[-1]) > size:
                raise UserError(f"{path} is truncated or damaged: it does not hold all of {name}")

    def tensors(self) -> dict[str, LazyTensor]:
        return {
            name: LazyTensor(e.shape, e.dtype, partial(self.read, name)) for name, e in self.entries.items()
        }

    def read(self, name: str) -> np.ndarray:
        entry = self.entries[name]
        array = np.empty(entry.shape, entry.dtype)
        self.read_into(name, array)
        return array

    def read_into(self, name: str, target: np.ndarray) -> None:
        if not target.flags.c_contiguous:
            target[...] = self.read(name)
            return
        rest = target.reshape(-1).view(np.uint8).data
        with self._open() as file:
            for offset, length in self.entries[name].spans:
                file.seek(offset)
                while length:  # one call reads at most 2 GiB
                    if not (count := file.readinto(rest[:length])):
                        raise UserError(f"{self.path} is truncated: it does not hold all of {name}")
                    rest, length = rest[count:], length - count


class SafetensorsWriter:
    """Takes the declared tensors in order. It holds no file open, so thousands can be filled side by side."""

    def __init__(
        self, path: Path, declared: Mapping[str, tuple[Shape, np.dtype]], metadata: Mapping[str, str]
    ) -> None:
        header: dict[str, object] = {"__metadata__": dict(metadata)}
        end = 0
        for name, (shape, dtype) in declared.items():
            start, end = end, end + math.prod(shape) * dtype.itemsize
            header[name] = {"dtype": SAFETENSORS_NAMES[dtype], "shape": shape, "data_offsets": (start, end)}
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


def write_safetensors(path: Path, tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str]) -> None:
    writer = SafetensorsWriter(path, {name: (t.shape, t.dtype) for name, t in tensors.items()}, metadata)
    for name, tensor in tensors.items():
        writer.append(name, tensor.read())


def _index_safetensors(file: IO[bytes], size: int) -> dict[str, Entry]:
    (header_bytes,) = struct.unpack("<Q", file.read(8))
    if header_bytes > min(size - 8, MAX_SAFETENSORS_HEADER_BYTES):
        raise ValueError("its header is cut short")
    header = json.loads(file.read(header_bytes))
    header.pop("__metadata__", None)
    entries = {}
    for name, item in header.items():
        start, end = item["data_offsets"]
        span = (8 + header_bytes + start, end - start)
        entries[name] = Entry(tuple(item["shape"]), DTYPES[item["dtype"]], (span,))
    return entries


def _index_ckpt(file: IO[bytes], size: int) -> dict[str, Entry]:
    size = _check_crc(file, size)
    entries: dict[str, Entry] = {}
    offset = 0
    while offset < size:
        file.seek(offset)
        name, shape, type_name, header_bytes, length = _parse_ckpt_header(file.read(CKPT_HEADER_BYTES))
        span = (offset + header_bytes, length)
        offset += header_bytes + length
        if type_name != "str":  # notes that a trainer appended
            earlier = entries[name].spans if name in entries else ()
            entries[name] = Entry(shape, DTYPES[type_name], (*earlier, span))
    if not entries:
        raise ValueError("it holds no tensor")
    return entries


def _parse_ckpt_header(head: bytes) -> tuple[str, Shape, str, int, int]:
    """An entry up to its content: {1: {1: name, 2: {1: dims, 2: type, 3: content}}}."""

    def opens(number: int, at: int) -> tuple[int, int]:
        if head[at] != number << 3 | wire.BYTES:
            raise ValueError("an entry is not a tensor")
        length, start = wire.varint(head, at + 1)
        if length < 0:
            raise ValueError("an entry has a negative length")
        return length, start

    _, at = opens(1, 0)
    length, at = opens(1, at)
    name = head[at : at + length].decode()
    _, at = opens(2, at + length)
    dims = []
    while head[at] == 1 << 3 | wire.VARINT:
        dim, at = wire.varint(head, at + 1)
        dims.append(dim)
    length, at = opens(2, at)
    type_name = head[at : at + length].decode()
    length, at = opens(3, at + length)
    return name, () if dims == [0] else tuple(dims), type_name, at, length


def _check_crc(file: IO[bytes], size: int) -> int:
    """The size without the checksum that a `.ckpt` may end in."""
    file.seek(body := max(size - CRC_TRAILER_BYTES, 0))
    trailer = file.read(CRC_TRAILER_BYTES)
    if not trailer.startswith(CRC_MARK):
        return size
    file.seek(0)
    crc, block = 0, 1 << 24
    for start in range(0, body, block):
        crc = zlib.crc32(file.read(min(block, body - start)), crc)
    if crc != int.from_bytes(trailer.removeprefix(CRC_MARK), "big"):
        raise ValueError("its checksum differs")
    return body
