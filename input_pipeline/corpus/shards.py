"""Shards: zstd files of JSON lines, which are either whole or absent."""

import io
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import orjson
import zstandard
from etils import epath

from input_pipeline.io.output import write_whole

Record = dict[str, Any]


def write_shard(path: epath.Path, lines: Sequence[bytes]) -> None:
    write_whole(path, zstandard.ZstdCompressor(level=1, write_checksum=True).compress(b"".join(lines)))


class Shard(Sequence[Record]):
    """The file is read at first use, and a record is parsed when it is asked for."""

    def __init__(self, path: epath.Path) -> None:
        self._path = path

    @cached_property
    def lines(self) -> list[bytes]:
        return io.BytesIO(zstandard.decompress(self._path.read_bytes())).readlines()

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, row: Any) -> Any:
        return orjson.loads(self.lines[row])

    def __iter__(self) -> Iterator[Record]:
        return map(orjson.loads, self.lines)


def to_line(record: Record) -> bytes:
    return orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
