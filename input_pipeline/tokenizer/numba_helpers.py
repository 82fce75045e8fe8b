"""Numba helpers for the BPE encoder and the word segmenter."""

from collections.abc import Sequence

import numba
import numpy as np

compiled = numba.njit(cache=True, nogil=True)
inlined = numba.njit(inline="always")  # a call would count references to each array that it passes


def code_points(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The texts end to end, and the offsets between them, from 0 to the total."""
    return np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32), np.cumsum([0, *map(len, texts)])


@inlined
def pair_key(left: int, right: int) -> np.int64:
    return (np.int64(left) + 1) << 32 | right


@inlined
def slot_of(keys: np.ndarray, left: int, right: int) -> int:
    """Where a pair is in a hash table of 2**n `keys`, or else the free slot (holding 0) where it would go."""
    key, last = pair_key(left, right), len(keys) - 1
    slot = int(key * 0x1E3779B97F4A7C15 >> 36) & last
    while keys[slot] != key and keys[slot] != 0:
        slot = (slot + 1) & last
    return slot
