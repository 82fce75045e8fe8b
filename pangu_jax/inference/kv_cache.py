"""Allocation of the KV cache's slots, with prefix caching. A slot holds one token's keys and values."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

MAX_CACHED_PREFIXES = 32
NO_IDS = np.zeros(0, np.int32)


class Prefix(NamedTuple):
    ids: np.ndarray
    slots: np.ndarray


class SlotAllocator:
    """Counts the references to each slot, so that sequences which start alike can share."""

    def __init__(self, size: int) -> None:
        self._ref_counts = np.zeros(size, np.int32)
        self._cached: deque[Prefix] = deque()  # of finished sequences, oldest first

    def allocate(
        self, count: int, ids: np.ndarray = NO_IDS, running: Iterable[Prefix] = ()
    ) -> tuple[np.ndarray, int] | None:
        """Slots for a sequence that starts with `ids`, and how many are already computed. None: no room."""
        hits = (other.slots[: common_length(ids, other.ids)] for other in (*running, *self._cached))
        shared = max(hits, key=len, default=np.zeros(0, np.intp))
        self._ref_counts[shared] += 1
        while len(free := np.flatnonzero(self._ref_counts == 0)) < count - len(shared):
            if not self._cached:
                self._ref_counts[shared] -= 1
                return None
            self._evict()
        fresh = free[: count - len(shared)]
        self._ref_counts[fresh] = 1
        return np.concatenate([shared, fresh]), len(shared)

    def free(self, slots: np.ndarray, computed_ids: np.ndarray = NO_IDS) -> None:
        """The slots of `computed_ids` stay cached until their room is needed."""
        self._ref_counts[slots[len(computed_ids) :]] -= 1
        self._cached.append(Prefix(computed_ids, slots[: len(computed_ids)]))
        if len(self._cached) > MAX_CACHED_PREFIXES:
            self._evict()

    def _evict(self) -> None:
        self._ref_counts[self._cached.popleft().slots] -= 1


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
