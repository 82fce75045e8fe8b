"""Cutting Chinese into words exactly as jieba 0.42 does by default, compiled.

The released vocabulary was trained on jieba's words, so its ids depend on every cut. This reads jieba's
dictionary and hidden Markov model, and keeps its order of additions and its way of breaking ties. It shares
no state with the jieba module, whose dictionary any other code in the process may change.
"""

import functools
import itertools
import math
import pickle
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from input_pipeline.tokenizer.numba_helpers import code_points, compiled, pair_key, slot_of

_FIRST_HAN, _LAST_HAN = 0x4E00, 0x9FD5
_IMPOSSIBLE = -3.14e100  # jieba's log of zero
_STATES = "BEMS"  # a character Begins, Ends, is in the Middle of, or Singly is a word; ties go to the later
_END, _SINGLE = 1, 3
_PREVIOUS = np.array([[1, 3], [0, 2], [0, 2], [1, 3]])  # the two states that each may follow
_ROOT = 1 << 20  # the trie's slots come before it: about twice as many as the dictionary has prefixes
_SPACE, _LINE_FEED, _RETURN, _DOT, _PERCENT, _ZERO, _NINE = map(ord, " \n\r.%09")
_IS_ALPHANUMERIC = np.array([chr(point).isalnum() for point in range(128)])
_MAY_JOIN = _IS_ALPHANUMERIC | np.array([chr(point) in "+#&._%-" for point in range(128)])


class _Tables(NamedTuple):
    edges: np.ndarray  # a trie as a hash table: a slot holds its parent's slot and its character
    scores: np.ndarray  # for each slot, the log probability of its word, or 0 if it is only a prefix
    unknown_score: float
    start: np.ndarray  # log probabilities of the hidden Markov model: [state]
    transition: np.ndarray  # [state, next state]
    emission: np.ndarray  # [character, state]


def spaced_words(texts: Sequence[str], space: str, newline: str) -> list[str]:
    """Each text's words with a space between each two, and its own spaces and newlines replaced."""
    points, offsets = _spaced_words(*code_points(texts), ord(space), ord(newline), _tables())
    spaced = str(points.data, "utf-32-le")
    return [spaced[start:end] for start, end in itertools.pairwise(offsets.tolist())]


@functools.cache
def _tables() -> _Tables:
    jieba = find_spec("jieba")  # found but not imported, which is slow
    if jieba is None or jieba.origin is None:
        raise ModuleNotFoundError("the released vocabulary needs jieba's dictionary: pip install jieba")
    folder = Path(jieba.origin).parent
    start, transition, emission = (
        pickle.loads((folder / "finalseg" / f"prob_{name}.p").read_bytes())
        for name in ("start", "trans", "emit")
    )
    emissions = np.full((0x10000, len(_STATES)), _IMPOSSIBLE)
    for column, state in enumerate(_STATES):
        emissions[list(map(ord, emission[state])), column] = list(emission[state].values())
    dictionary = (folder / "dict.txt").read_text("utf-8").encode("utf-32-le")
    return _Tables(
        *_build_trie(np.frombuffer(dictionary, np.uint32)),
        start=np.array([start[state] for state in _STATES]),
        transition=np.array([[transition[a].get(b, _IMPOSSIBLE) for b in _STATES] for a in _STATES]),
        emission=emissions,
    )


@compiled
def _build_trie(lines: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """From lines of `word count tag`."""
    edges, scores = np.zeros(_ROOT, np.int64), np.zeros(_ROOT)
    total = at = 0
    while at < len(lines):
        node = _ROOT
        while lines[at] != _SPACE:
            parent, node = node, slot_of(edges, node, lines[at])
            edges[node] = pair_key(parent, lines[at])
            at += 1
        count, at = 0, at + 1
        while _ZERO <= lines[at] <= _NINE:
            count, at = 10 * count + lines[at] - _ZERO, at + 1
        scores[node] = count
        total += count
        while at < len(lines) and lines[at - 1] != _LINE_FEED:
            at += 1
    for node in range(_ROOT):
        if scores[node]:
            scores[node] = math.log(scores[node]) - math.log(total)
    return edges, scores, -math.log(total)


@compiled
def _spaced_words(
    points: np.ndarray, offsets: np.ndarray, space: int, newline: int, tables: _Tables
) -> tuple[np.ndarray, np.ndarray]:
    spaced, spaced_offsets, size = np.empty(2 * len(points), np.uint32), np.zeros_like(offsets), 0
    for nth in range(1, len(offsets)):
        text = points[offsets[nth - 1] : offsets[nth]]
        joined = _joined(text, tables)
        for at in range(len(text)):
            if at > 0 and not joined[at]:
                spaced[size] = _SPACE
                size += 1
            spaced[size] = space if text[at] == _SPACE else newline if text[at] == _LINE_FEED else text[at]
            size += 1
        spaced_offsets[nth] = size
    return spaced[:size], spaced_offsets


@compiled
def _joined(text: np.ndarray, tables: _Tables) -> np.ndarray:
    """Whether each character is in one word with the character before it."""
    edges, scores, unknown_score, start, transition, emission = tables
    word_ends = _likeliest_words(text, edges, scores, unknown_score)
    joined = np.zeros(len(text), np.bool_)
    at = 0
    while at < len(text):
        end = word_ends[at]
        if end > at + 1:
            for inside in range(at + 1, end):
                joined[inside] = True
        elif _may_join(text[at]):
            # A run of lone characters may hold words that the dictionary lacks.
            while end < len(text) and word_ends[end] == end + 1 and _may_join(text[end]):
                end += 1
            if end > at + 1 and not _is_word(text[at:end], edges, scores):
                _join_unknown(text[at:end], joined[at:end], start, transition, emission)
        elif at > 0 and text[at] == _LINE_FEED and text[at - 1] == _RETURN:
            joined[at] = True
        at = end
    return joined


@compiled
def _likeliest_words(
    text: np.ndarray, edges: np.ndarray, scores: np.ndarray, unknown_score: float
) -> np.ndarray:
    """For each place, where the first word ends in the likeliest cutting from there on."""
    word_ends = np.arange(1, len(text) + 1)
    best = np.zeros(len(text) + 1)
    stop = len(text)  # no word reaches past punctuation or white space
    for at in range(len(text) - 1, -1, -1):
        if not _may_join(text[at]):
            stop = at
            continue
        node, found = _ROOT, False
        best[at] = unknown_score + best[at + 1]
        for last in range(at, stop):
            node = slot_of(edges, node, text[last])
            if edges[node] == 0:
                break
            if scores[node] and (not found or scores[node] + best[last + 1] >= best[at]):
                best[at], word_ends[at], found = scores[node] + best[last + 1], last + 1, True
    return word_ends


@compiled
def _is_word(text: np.ndarray, edges: np.ndarray, scores: np.ndarray) -> bool:
    node = _ROOT
    for point in text:
        node = slot_of(edges, node, point)
        if edges[node] == 0:
            return False
    return scores[node] != 0


@compiled
def _join_unknown(
    text: np.ndarray, joined: np.ndarray, start: np.ndarray, transition: np.ndarray, emission: np.ndarray
) -> None:
    """Han is left to the Markov model. Other words are `[a-zA-Z0-9]+(\\.\\d+)?%?`, and what lies between."""
    at, size = 0, len(text)
    while at < size:
        end = at + 1
        if _is_han(text[at]):
            while end < size and _is_han(text[end]):
                end += 1
            _viterbi(text[at:end], joined[at:end], start, transition, emission)
        else:
            is_alphanumeric = _IS_ALPHANUMERIC[text[at]]
            while end < size and not _is_han(text[end]) and _IS_ALPHANUMERIC[text[end]] == is_alphanumeric:
                end += 1
            if is_alphanumeric and end + 1 < size and text[end] == _DOT and _ZERO <= text[end + 1] <= _NINE:
                end += 1
                while end < size and _ZERO <= text[end] <= _NINE:
                    end += 1
            if is_alphanumeric and end < size and text[end] == _PERCENT:
                end += 1
            for inside in range(at + 1, end):
                joined[inside] = True
        at = end


@compiled
def _viterbi(
    text: np.ndarray, joined: np.ndarray, start: np.ndarray, transition: np.ndarray, emission: np.ndarray
) -> None:
    best, came_from = np.empty((len(text), 4)), np.empty((len(text), 4), np.int64)
    for state in range(4):
        best[0, state] = start[state] + emission[text[0], state]
    for at in range(1, len(text)):
        for state in range(4):
            best[at, state] = -np.inf
            for previous in _PREVIOUS[state]:
                score = best[at - 1, previous] + transition[previous, state] + emission[text[at], state]
                if score >= best[at, state]:
                    best[at, state], came_from[at, state] = score, previous
    state = _SINGLE if best[-1, _SINGLE] >= best[-1, _END] else _END
    for at in range(len(text) - 1, 0, -1):
        state = came_from[at, state]
        joined[at] = state != _END and state != _SINGLE


@compiled
def _is_han(point: int) -> bool:
    return _FIRST_HAN <= point <= _LAST_HAN


@compiled
def _may_join(point: int) -> bool:
    return _MAY_JOIN[point] if point < 128 else _is_han(point)
