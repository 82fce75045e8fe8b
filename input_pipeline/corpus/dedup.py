"""Deduplication across shards, as a series of shuffles.

Documents are ranked: better source first, then longer, then by hash. A document is dropped exactly when a
better one that is *kept* is close enough to it, so a chain of small edits never costs a text that is far from
every survivor, and the result does not depend on how the documents are sharded.

1. `_sign` sends each document's LSH keys to the partition that owns them.
2. `_pair` links each member of a bucket to the bucket's best few.
3. In rounds, a shard requests the documents that its own are linked to and compares them (`_verify`), and
   their shards send them (`_reply`). Most documents are decided in the first round.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from input_pipeline.corpus.config import KINDS, CorpusConfig
from input_pipeline.corpus.engines import Engine, Message, Received, Shuffled
from input_pipeline.corpus.minhash import band_keys, jaccard, shingles, signatures
from input_pipeline.corpus.shards import Record

# However full a bucket is, each member is compared with this many of its best. That keeps the work linear.
LEADERS = 4
# A document's address is its shard and row. A link is a row of the shard that holds it, and an address.
_ROW_BITS, _ADDRESS_BITS = 21, 43
_ROW, _ADDRESS = (1 << _ROW_BITS) - 1, (1 << _ADDRESS_BITS) - 1
_ENTRY = np.dtype([("key", "u8"), ("rank", "u8"), ("tie", "u8"), ("address", "u8")])

Load = Callable[[int], Sequence[Record]]


class Duplicate(NamedTuple):
    similarity: float
    of: str  # the id of the kept document
    address: int
    is_exact: bool


@dataclass
class _State:
    links: np.ndarray  # from each undecided document to the better ones that it may be a copy of
    duplicates: dict[int, Duplicate] = field(default_factory=dict)


def find_duplicates(engine: Engine, load: Load, shards: int, config: CorpusConfig) -> Shuffled:
    """The last shuffle, which `verdicts` reads."""
    data = engine.shuffle(partial(_sign, load, shards, config), shards, None, "signing")
    data = engine.shuffle(_pair, shards, data, "pairing")
    for round_ in itertools.count(1):
        data = engine.shuffle(partial(_verify, load, config), shards, data, "comparing")
        if "request" not in data.topics:
            break
        data = engine.shuffle(partial(_reply, load, round_), shards, data, "fetching")
    return engine.shuffle(_count_copies, shards, data, "counting")


def verdicts(received: Received) -> tuple[dict[int, Duplicate], dict[int, int]]:
    """By row: the shard's duplicates, and how many copies its kept documents had."""
    copies: dict[int, int] = defaultdict(int)
    for rows, counts in received("copies"):
        for row, count in zip(rows.tolist(), counts.tolist(), strict=True):
            copies[row] += count
    return next(received("duplicates")), copies


def _sign(load: Load, parts: int, config: CorpusConfig, shard: int, _: Received) -> Iterator[Message]:
    records = list(load(shard))
    texts = [record["text"] for record in records]
    digests = np.array([xxh3_64_intdigest(text.encode()) for text in texts], np.uint64)
    keys = np.column_stack([digests, band_keys(signatures(texts, config.ngram), config.jaccard)])
    entries = np.empty(keys.shape, _ENTRY)
    entries["key"] = keys
    entries["rank"] = (np.array([_rank(r) for r in records], np.uint64) | digests >> 32)[:, None]
    entries["tie"] = np.array([_tie(record["id"]) for record in records], np.uint64)[:, None]
    entries["address"] = (shard << _ROW_BITS | np.arange(len(records)))[:, None]
    yield from _route("entries", entries.ravel(), keys.ravel() % parts)


def _rank(record: Record) -> int:
    return KINDS.index(record["source"]) << 60 | (2**28 - 1 - len(record["text"])) << 32


def _tie(name: str) -> int:
    """Among identical texts, the file's name counts before the folder that it happens to lie in."""
    return (
        xxh3_64_intdigest(name.rpartition("/")[2].encode()) >> 24 << 24
        | xxh3_64_intdigest(name.encode()) >> 40
    )


def _pair(_: int, received: Received) -> Iterator[Message]:
    entries = np.concatenate([np.empty(0, _ENTRY), *received("entries")])
    order = np.argsort(entries["key"])
    repeats = ~_starts(entries["key"][order])
    entries = entries.take(order[repeats | np.roll(repeats, -1)])  # most buckets hold one document
    entries = entries.take(np.lexsort([entries[name] for name in ("address", "tie", "rank", "key")]))
    starts = _starts(entries["key"])
    # Identical texts have one rank, and share one place among the leaders.
    is_new = starts | _starts(entries["rank"])
    distinct = np.flatnonzero(is_new)
    first = (np.cumsum(is_new) - 1)[starts][np.cumsum(starts) - 1]
    for place in range(LEADERS):
        members = np.flatnonzero(first + place < len(distinct))
        leaders = distinct[first[members] + place]
        worse, better = entries["address"][np.stack([members, leaders])[:, leaders < members]]
        yield from _route("links", (worse & _ROW) << _ADDRESS_BITS | better, worse >> _ROW_BITS)


def _verify(load: Load, config: CorpusConfig, shard: int, received: Received) -> Iterator[Message]:
    state = next(received("state"), None) or _State(
        _distinct(np.concatenate([np.empty(0, "u8"), *received("links")]))
    )
    records = load(shard)
    own_shingles = cache(lambda row: shingles(records[row]["text"], config.ngram))
    links = state.links[np.argsort(state.links & _ADDRESS)]
    rows, addresses = links >> _ADDRESS_BITS, links & _ADDRESS
    is_open = np.ones(len(links), bool)
    gone = []
    for dropped, documents in received("reply"):
        gone += dropped
        for address, is_kept, record in documents:
            theirs = shingles(record["text"], config.ngram)
            for link in range(*addresses.searchsorted(np.array([address, address + 1], "u8"))):
                row = int(rows[link])
                similarity = jaccard(own_shingles(row), theirs)
                is_open[link] = similarity >= config.jaccard and not is_kept
                if similarity >= config.jaccard and is_kept:
                    is_exact = similarity == 1 and records[row]["text"] == record["text"]
                    found = Duplicate(similarity, record["id"], address, is_exact)
                    state.duplicates[row] = max(found, state.duplicates.get(row, found))
    is_open &= ~np.isin(addresses, np.array(gone, "u8")) & ~np.isin(rows, np.fromiter(state.duplicates, "u8"))
    state.links = links[is_open]
    yield Message(shard, "state", state)
    wanted = _distinct(state.links & _ADDRESS)
    for to, topic, some in _route("request", wanted, wanted >> _ROW_BITS):
        yield Message(to, topic, (shard, some))


def _reply(load: Load, round_: int, shard: int, received: Received) -> Iterator[Message]:
    state: _State = next(received("state"))
    yield Message(shard, "state", state)
    undecided = set(_distinct(state.links >> _ADDRESS_BITS).tolist())
    records = load(shard)
    for requester, addresses in received("request"):
        dropped, documents = [], []
        for address in addresses.tolist():
            row = address & _ROW
            if row in state.duplicates:
                dropped.append(address)
            # Undecided texts are sent once, so that false links do not make documents wait for each other.
            elif row not in undecided or round_ == 2:
                documents.append((address, row not in undecided, records[row]))
        yield Message(requester, "reply", (dropped, documents))


def _count_copies(shard: int, received: Received) -> Iterator[Message]:
    duplicates = next(received("state")).duplicates
    yield Message(shard, "duplicates", duplicates)
    addresses = np.array([duplicate.address for duplicate in duplicates.values()], "u8")
    for to, topic, some in _route("copies", addresses, addresses >> _ROW_BITS):
        yield Message(to, topic, np.unique(some & _ROW, return_counts=True))


def _route(topic: str, values: np.ndarray, destinations: np.ndarray) -> Iterator[Message]:
    order = np.argsort(destinations)
    values, destinations = values.take(order), destinations[order]
    for start, end in itertools.pairwise([*np.flatnonzero(_starts(destinations)), len(values)]):
        yield Message(int(destinations[start]), topic, values[start:end])


def _starts(values: np.ndarray) -> np.ndarray:
    """Where each run of equal values begins."""
    starts = np.ones(len(values), bool)
    starts[1:] = values[1:] != values[:-1]
    return starts


def _distinct(values: np.ndarray) -> np.ndarray:
    values = np.sort(values)
    return values[_starts(values)]
