"""MindSpore's `.ckpt` files, read a tensor at a time."""

import zlib
from typing import IO

from etils import epath

from ascend_bridge import wire
from input_pipeline.io.tensor_file import DTYPE_NAMES, Entry, TensorFile
from input_pipeline.io.tensors import Shape

SUFFIXES = (".ckpt", ".safetensors")
DTYPES = {dtype.name: dtype for dtype in DTYPE_NAMES}  # MindSpore has NumPy's names, with capitals
CRC_MARK, CRC_TRAILER_BYTES = b"crc_num", 17
HEADER_BYTES = 512  # enough for an entry's name, shape and type


def open_weights(path: epath.Path) -> TensorFile:
    """In either of the formats that MindSpore writes."""
    return TensorFile(path) if path.suffix == ".safetensors" else CkptFile(path)


class CkptFile(TensorFile):
    kind = "MindSpore checkpoint"

    def _index(self, file: IO[bytes], size: int) -> dict[str, Entry]:
        size = _check_crc(file, size)
        entries: dict[str, Entry] = {}
        offset = 0
        while offset < size:
            file.seek(offset)
            name, shape, type_name, header_bytes, length = _parse_header(file.read(HEADER_BYTES))
            span = (offset + header_bytes, length)
            offset += header_bytes + length
            if type_name != "str":  # notes that a trainer appended
                earlier = entries[name].spans if name in entries else ()  # over 512 MiB, it comes in parts
                entries[name] = Entry(shape, DTYPES[type_name.lower()], (*earlier, span))
        if not entries:
            raise ValueError("it holds no tensor")
        return entries


def _parse_header(head: bytes) -> tuple[str, Shape, str, int, int]:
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
