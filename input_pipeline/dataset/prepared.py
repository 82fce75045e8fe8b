"""Prepared data as it is stored, and reading it back. `docs/data.md` lists the files."""

import bisect
import json
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from input_pipeline.dataset.hash_index import BLOCK, ENTRY, FENCES, TABLE, HashIndex
from input_pipeline.io.errors import UserError
from input_pipeline.io.files import is_remote
from input_pipeline.io.shared_reads import read_once
from input_pipeline.io.storage import read_range, sizes_in
from input_pipeline.tokenizer.tokenizer import Tokenizer

FORMAT = 1
MANIFEST = "prepared.json"  # written last: the data is whole when this is there
SHARDS = "shards"
FETCHED_WHOLE_BYTES = 16 << 20  # a smaller source in a store costs a request a shard, not one a row


class Shard(NamedTuple):
    """`NAME.tokens` holds whole documents end to end, and `NAME.index` a `hash_index.ENTRY` for each."""

    name: str
    documents: int
    tokens: int


def token_dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")


class Concatenated:
    """Pieces of the given lengths as one run of tokens. `read(piece, start, stop)` gives part of one."""

    def __init__(self, lengths: Any, read: Callable[[int, int, int], np.ndarray]) -> None:
        self._offsets = [0, *np.cumsum(lengths, dtype=np.int64).tolist()]
        self._read = read

    def __len__(self) -> int:
        return self._offsets[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        parts = []
        while start < stop:
            piece = bisect.bisect_right(self._offsets, start) - 1
            offset, end = self._offsets[piece], min(stop, self._offsets[piece + 1])
            parts.append(self._read(piece, start - offset, end - offset))
            start = end
        return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.empty(0, np.int32)])


class Prepared:
    """A finished data set. Opening it reads the manifest and two listings, however large it is."""

    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                raise UserError(
                    f"{folder}: prepared in format {manifest['format']}; upgrade pangu-jax to read it"
                )
            self.job: str = manifest["job"]
            self.input_hash: str | None = manifest.get("input_hash")
            self.content_hash: str = manifest["content_hash"]
            self.tokenizer_hash: str = manifest["tokenizer_hash"]
            self._dtype = np.dtype(manifest["dtype"])
            shards = [Shard(*shard) for shard in manifest["shards"]]
        except FileNotFoundError:
            raise UserError(f"{folder} is not finished; run the same prepare command again") from None
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{folder / MANIFEST}: truncated or damaged; prepare the data again") from None

        self.documents = sum(shard.documents for shard in shards)
        shard_sizes = {f"{shard.name}.tokens": shard.tokens * self._dtype.itemsize for shard in shards}
        self._require(folder / SHARDS, shard_sizes)
        self._require(
            folder, {TABLE: self.documents * ENTRY.itemsize, FENCES: 8 * -(-self.documents // BLOCK)}
        )
        self._files = [f"{folder}/{SHARDS}/{shard.name}.tokens" for shard in shards]
        self._sizes = [shard.tokens * self._dtype.itemsize for shard in shards]
        self._is_fetched_whole = is_remote(folder) and sum(self._sizes) <= FETCHED_WHOLE_BYTES
        self._fetched: dict[int, bytes] = {}
        self._locks = [threading.Lock() for _ in shards if self._is_fetched_whole]
        self.tokens = Concatenated([shard.tokens for shard in shards], self._read)
        self.by_hash = HashIndex(folder, self.documents)

    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.load(self.folder)
        if tokenizer.hash != self.tokenizer_hash:
            raise UserError(f"{self.folder}: tokenizer.model is not the one that the data was prepared with")
        return tokenizer

    def _require(self, place: epath.Path, sizes: dict[str, int]) -> None:
        def first_wrong() -> np.ndarray:
            found = sizes_in(place)
            return np.array(next((name for name, size in sizes.items() if found.get(name) != size), ""))

        if wrong := read_once(f"files of {self.content_hash} in {place}", first_wrong).item():
            raise UserError(
                f"{place / wrong}: missing or truncated; delete {self.folder} and prepare the data again"
            )

    def _read(self, shard: int, start: int, stop: int) -> np.ndarray:
        width = self._dtype.itemsize
        if not self._is_fetched_whole:
            return np.frombuffer(read_range(self._files[shard], start * width, stop * width), self._dtype)
        with self._locks[shard]:
            if shard not in self._fetched:
                self._fetched[shard] = read_range(self._files[shard], 0, self._sizes[shard])
        return np.frombuffer(self._fetched[shard], self._dtype)[start:stop]
