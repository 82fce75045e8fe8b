"""A data set's documents sorted by a hash of their content.

A few small reads then give a random sample (the first entries) or every copy of a document, at any size.
"""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from etils import epath

from input_pipeline.io.object_store import REQUESTS_AT_ONCE
from input_pipeline.io.output import scratch_folder, whole_file, write_whole
from input_pipeline.io.storage import read_range

ENTRY = np.dtype([("hash", "<u8"), ("start", "<i8"), ("length", "<i4")])  # in tokens, with the end token
TABLE, FENCES = "by-hash.table", "by-hash.fences"
BLOCK = 1024  # entries from one fence to the next
_ENTRIES_IN_MEMORY = 1 << 22


def hash_of(ids: bytes) -> bytes:
    return hashlib.sha256(ids).digest()[:8]


def write_index(folder: epath.Path, shards: Iterable[np.ndarray], count: int) -> None:
    """Sorts `count` entries in bounded memory: into files by their hash's first bits, then file by file."""
    bits = (count // _ENTRIES_IN_MEMORY).bit_length()
    lowest = np.array([bucket << (64 - bits) for bucket in range(1, 1 << bits)], np.uint64)
    fences, written = [], 0
    with (
        whole_file(folder / TABLE) as draft,
        draft.open("wb") as table,
        scratch_folder(folder) as scratch,
    ):
        buckets = [scratch / str(bucket) for bucket in range(1 << bits)]
        for entries in map(_sorted, shards):
            for bucket, part in zip(
                buckets, np.split(entries, entries["hash"].searchsorted(lowest)), strict=True
            ):
                with bucket.open("ab") as file:
                    file.write(part.tobytes())
        for bucket in buckets:
            entries = _sorted(np.fromfile(bucket, ENTRY))
            bucket.unlink()
            table.write(entries.tobytes())
            fences.append(entries["hash"][-written % BLOCK :: BLOCK].tobytes())
            written += len(entries)
    write_whole(folder / FENCES, b"".join(fences))


class HashIndex:
    def __init__(self, folder: epath.Path, count: int) -> None:
        self._table, self._fences, self._count = str(folder / TABLE), str(folder / FENCES), count

    def read(self, start: int, stop: int) -> np.ndarray:
        stop = min(stop, self._count)
        return np.frombuffer(read_range(self._table, start * ENTRY.itemsize, stop * ENTRY.itemsize), ENTRY)

    def find(self, hashes: np.ndarray) -> np.ndarray:
        """Every entry whose hash is among `hashes`, which are sorted and distinct."""
        blocks = -(-self._count // BLOCK)
        fences = np.frombuffer(read_range(self._fences, 0, 8 * blocks), "<u8")
        # A block may hold any hash from its own fence to the next one, both included.
        first = hashes.searchsorted(fences, "left")
        last = np.append(hashes.searchsorted(fences[1:], "right"), len(hashes))
        wanted = np.flatnonzero(first < last)
        runs = np.split(wanted, np.flatnonzero((np.diff(wanted) > 1) | (wanted[1:] % 256 == 0)) + 1)

        def matches(run: np.ndarray) -> np.ndarray:
            entries = self.read(int(run[0]) * BLOCK, int(run[-1] + 1) * BLOCK)
            nearest = hashes.searchsorted(entries["hash"]).clip(max=len(hashes) - 1)
            return entries[hashes[nearest] == entries["hash"]]

        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            return np.concatenate([np.empty(0, ENTRY), *pool.map(matches, filter(len, runs))])


def _sorted(entries: np.ndarray) -> np.ndarray:
    return entries[entries["hash"].argsort(kind="stable")]
