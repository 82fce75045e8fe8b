"""A group of text files, which is the work that one process takes, and the shards that it becomes.

A shard is named after all that it depends on, so one that is there need not be made again.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from etils import epath

from input_pipeline.dataset import tfds_format
from input_pipeline.dataset.hash_table import ENTRY, hash_of
from input_pipeline.dataset.prepared import SHARDS, Shard, token_dtype
from input_pipeline.io.grouping import in_groups
from input_pipeline.io.output import drafts_removed_on_sigterm, write_whole
from input_pipeline.readers.text_files import TextFile
from input_pipeline.tokenizer.tokenizer import Tokenizer

SHARD_CHARACTERS = 32_000_000
_BATCH_CHARACTERS = 200_000
_MIN_GROUP_BYTES, _MAX_GROUP_BYTES = 1 << 20, 1 << 28

_Encoded = tuple[np.ndarray, np.ndarray]  # documents end to end, and an ENTRY for each


@dataclass(frozen=True)
class Group:
    files: Sequence[TextFile]
    tokenizer: Tokenizer
    name: str
    records: epath.Path  # its documents as TFDS reads them
    marker: epath.Path  # written last; it lists the shards

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def finished_shards(self, present: Collection[str]) -> list[Shard] | None:
        """None while it is unfinished. `present` names the files in the folder of shards."""
        if self.marker.name not in present:
            return None
        marker = json.loads(self.marker.read_bytes())
        return [Shard(*shard) for shard in marker["shards"]] if marker["name"] == self.name else None

    def build(
        self,
        present: Collection[str],
        threads: int,
        skip_bad: bool,
        on_shard: Callable[[], object] = lambda: None,
    ) -> None:
        """This thread reads, a pool encodes outside Python's lock, and one more thread writes."""
        texts = (text for file in self.files for text in file.texts(skip_bad))
        names = []
        with (
            drafts_removed_on_sigterm(),
            ThreadPoolExecutor(threads) as encoders,
            ThreadPoolExecutor(1) as writer,
        ):
            writing = writer.submit(lambda: None)
            for number, batches in enumerate(_shards(texts)):
                names.append(f"{self.name}-{number:05d}")
                if f"{names[-1]}.index" not in present:
                    encoded = [encoders.submit(self._encode, batch) for batch in batches]
                    writing.result()  # raises its fault, and keeps at most two shards in memory
                    writing = writer.submit(self._write_shard, names[-1], encoded)
                on_shard()
            writing.result()
        self._finish(names)

    def index_of(self, shard: str) -> np.ndarray:
        return np.frombuffer((self.marker.parent / f"{shard}.index").read_bytes(), ENTRY)

    def _encode(self, texts: list[str]) -> _Encoded:
        documents = [ids for ids in self.tokenizer.encode_batch(texts) if len(ids)]
        lengths = np.array([len(ids) for ids in documents], np.int64)
        joined = np.concatenate([np.empty(0, np.int32), *documents])
        tokens = np.insert(joined, lengths.cumsum(), self.tokenizer.end_id).astype(
            token_dtype(self.tokenizer)
        )
        index = np.zeros(len(documents), ENTRY)
        index["length"] = lengths + 1
        index["hash"] = np.frombuffer(b"".join(map(hash_of, _documents(tokens, index))), "<u8")
        return tokens, index

    def _write_shard(self, name: str, batches: list[Future[_Encoded]]) -> None:
        tokens, index = map(np.concatenate, zip(*(batch.result() for batch in batches), strict=True))
        index["start"] = index["length"].cumsum(dtype=np.int64) - index["length"]
        write_whole(self.marker.parent / f"{name}.tokens", tokens.tobytes())
        write_whole(self.marker.parent / f"{name}.index", index.tobytes())

    def _finish(self, names: list[str]) -> None:
        shards = []

        def documents() -> Iterator[bytes]:
            for name in names:
                data = (self.marker.parent / f"{name}.tokens").read_bytes()
                tokens, index = np.frombuffer(data, token_dtype(self.tokenizer)), self.index_of(name)
                shards.append(Shard(name, len(index), len(tokens)))
                yield from _documents(tokens, index)

        # A marker of other text must not outlive its records. One of this text is another run's, and stays.
        if self.marker.exists() and self.finished_shards([self.marker.name]) is None:
            self.marker.unlink(missing_ok=True)
        tfds_format.write_records(self.records, documents())
        write_whole(self.marker, json.dumps({"name": self.name, "shards": shards}).encode())


def make_groups(files: Sequence[TextFile], out: epath.Path, tokenizer: Tokenizer) -> list[Group]:
    """Runs of files, enough of them to share among processes and machines."""
    limit = 1 << (sum(file.size for file in files) // 256).bit_length()
    runs = list(in_groups(files, lambda file: file.size, min(max(limit, _MIN_GROUP_BYTES), _MAX_GROUP_BYTES)))
    return [
        Group(
            files=run,
            tokenizer=tokenizer,
            name=signature(
                [file.version for file in run], tokenizer.hash, SHARD_CHARACTERS, _BATCH_CHARACTERS
            ),
            records=out / tfds_format.records_name(number, len(runs)),
            marker=out / SHARDS / f"group-{number:05d}-of-{len(runs):05d}.json",
        )
        for number, run in enumerate(runs)
    ]


def signature(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:20]


def _shards(texts: Iterable[str]) -> Iterator[Iterator[list[str]]]:
    """Each shard's batches, as they are read, so that encoding starts with the first."""
    seen = 0

    def shard_of(batch: list[str]) -> int:
        nonlocal seen
        before, seen = seen, seen + sum(map(len, batch))
        return before // SHARD_CHARACTERS

    batches = in_groups(texts, len, min(_BATCH_CHARACTERS, SHARD_CHARACTERS))
    return (shard for _, shard in itertools.groupby(batches, shard_of))


def _documents(tokens: np.ndarray, index: np.ndarray) -> Iterator[bytes]:
    data, ends = tokens.tobytes(), index["length"].cumsum(dtype=np.int64) * tokens.itemsize
    return (data[start:end] for start, end in itertools.pairwise([0, *ends.tolist()]))
