"""MinHash signatures and exact Jaccard similarity, over character n-grams without white space."""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from input_pipeline.corpus.characters import IS_SPACE, code_points

PERMUTATIONS = 128
_BASE = np.uint64(0x9E3779B97F4A7C15)


def signatures(texts: Sequence[str], ngram: int) -> np.ndarray:
    """uint32 [text, PERMUTATIONS]. The share of equal values in two rows estimates Jaccard similarity."""
    result = np.empty((len(texts), PERMUTATIONS), np.uint32)
    for text, row in zip(texts, result, strict=True):
        _sign(_shingle_hashes(code_points(text), IS_SPACE, ngram), _MULTIPLIERS, row)
    return result


def band_keys(signed: np.ndarray, threshold: float) -> np.ndarray:
    """uint64 [text, band]. Texts at `threshold` share a key 98 times in 100, and closer ones more often."""
    rows = max(r for r in range(1, 33) if (1 - threshold**r) ** (PERMUTATIONS // r) <= 0.02)
    bands = PERMUTATIONS // rows
    keys = np.tile(np.arange(1, bands + 1, dtype=np.uint64), (len(signed), 1))
    for row in range(rows):
        keys = _mix(keys * _BASE + signed[:, row : rows * bands : rows])
    return keys


def shingles(text: str, ngram: int) -> np.ndarray:
    """The set of a text's n-grams, as sorted 64-bit hashes."""
    hashes = np.sort(_shingle_hashes(code_points(text), IS_SPACE, ngram))
    return hashes[np.append(True, hashes[1:] != hashes[:-1])]


@numba.njit(cache=True)
def jaccard(a: np.ndarray, b: np.ndarray) -> float:
    """Of two results of `shingles`."""
    i = j = shared = 0
    while i < len(a) and j < len(b):
        x, y = a[i], b[j]
        shared += x == y
        i += x <= y
        j += y <= x
    return shared / (len(a) + len(b) - shared)


@numba.extending.register_jitable
def _mix(x: Any) -> Any:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


_MULTIPLIERS = _mix(np.arange(1, PERMUTATIONS + 1, dtype=np.uint64) * _BASE).astype(np.uint32) | np.uint32(1)


@numba.njit(cache=True)
def _shingle_hashes(points: np.ndarray, is_space: np.ndarray, ngram: int) -> np.ndarray:
    """A rolling hash of each n-gram. A text shorter than that is one n-gram."""
    visible = np.empty(len(points), np.uint64)
    length = 0
    for point in points:
        visible[length] = point + 1
        length += not is_space[point]
    width = min(ngram, length)
    rolling, leaving = np.uint64(0), np.uint64(1)
    for i in range(width):
        rolling = rolling * _BASE + visible[i]
        leaving *= _BASE
    hashes = np.empty(length - width + 1, np.uint64)
    hashes[0] = _mix(rolling)
    for i in range(width, length):
        rolling = rolling * _BASE + (visible[i] - leaving * visible[i - width])
        hashes[i - width + 1] = _mix(rolling)
    return hashes


@numba.njit(cache=True)
def _sign(hashes: np.ndarray, multipliers: np.ndarray, signature: np.ndarray) -> None:
    """Multiplying by an odd number permutes 32-bit words, and the inner loop is a few vector instructions."""
    signature[:] = 0xFFFFFFFF
    last = len(hashes) - 1
    for i in range(0, len(hashes), 4):
        a, b = np.uint32(hashes[i]), np.uint32(hashes[min(i + 1, last)])
        c, d = np.uint32(hashes[min(i + 2, last)]), np.uint32(hashes[min(i + 3, last)])
        for k in range(len(multipliers)):
            m = multipliers[k]
            least = min(np.uint32(a * m), np.uint32(b * m), np.uint32(c * m), np.uint32(d * m))
            signature[k] = min(signature[k], least)
