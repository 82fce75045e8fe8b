"""SentencePiece's BPE encoding of our vocabularies, compiled, for large amounts of text.

No merge can cross two characters that stand side by side in no token. In Chinese such a place comes every few
characters, so the text falls into short runs, and a plain search of each for its best merge needs no heap.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from input_pipeline.tokenizer.numba_helpers import code_points, compiled, inlined, pair_key, slot_of

_LONGEST_RUN = 256  # the search is quadratic, so a text with a longer run is left to SentencePiece


class BulkBpe:
    def __init__(self, ids: dict[str, int], byte_ids: list[int]) -> None:
        """`ids` of the tokens that text can spell. The lower the id, the earlier the merge."""
        self._byte_ids = np.array(byte_ids, np.int32)
        self._character_ids = np.zeros(0x110000, np.int32)  # 0: spelled in bytes
        pairs: dict[tuple[int, int], int] = {}  # what two ids merge into, or 0 if they are only neighbours
        for token, token_id in ids.items():
            if len(token) == 1:
                self._character_ids[ord(token)] = token_id
            for cut in range(1, len(token)):
                pairs.setdefault((ids[token[cut - 1]], ids[token[cut]]), 0)
                if token[:cut] in ids and token[cut:] in ids:
                    pairs[ids[token[:cut]], ids[token[cut:]]] = token_id
        entries = np.fromiter(itertools.chain(*pairs), np.int64).reshape(-1, 2)
        self._keys, self._merged = _pair_table(entries, np.fromiter(pairs.values(), np.int32))

    @classmethod
    def of(cls, model: Any) -> "BulkBpe | None":
        """None unless the parsed model file is of the kind that `vocabulary.py` trains."""
        trainer, normalizer, kinds = model.trainer_spec, model.normalizer_spec, model.SentencePiece
        texts, *columns = zip(
            *[(piece.piece, piece.type, piece.score) for piece in model.pieces], strict=True
        )
        types, scores = map(np.array, columns)
        normal = np.flatnonzero(types == kinds.NORMAL).tolist()
        ids = {texts[token].replace("▁", " "): token for token in normal}
        is_ours = (
            trainer.model_type == trainer.BPE
            and trainer.byte_fallback
            and normalizer.escape_whitespaces
            and not (normalizer.precompiled_charsmap or normalizer.add_dummy_prefix)
            and not normalizer.remove_extra_whitespaces
            and not {kinds.USER_DEFINED, kinds.UNUSED} & set(types.tolist())
            and (np.diff(scores[normal]) < 0).all()
            and 0 not in normal
            and {" ", *"".join(ids)} <= ids.keys()
        )
        return cls(ids, np.flatnonzero(types == kinds.BYTE).tolist()) if is_ours else None

    def encode(self, texts: Sequence[str]) -> list[np.ndarray | None]:
        """Each text's ids, or None where it has too long a run."""
        ids, spans = _encode(
            *code_points(texts), self._character_ids, self._byte_ids, self._keys, self._merged
        )
        return [None if end < 0 else ids[start:end] for start, end in spans.tolist()]


@compiled
def _pair_table(pairs: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    size = 2
    while size < 2 * len(pairs):
        size *= 2
    keys, merged = np.zeros(size, np.int64), np.zeros(size, np.int32)
    for row in range(len(pairs)):
        slot = slot_of(keys, pairs[row, 0], pairs[row, 1])
        keys[slot], merged[slot] = pair_key(pairs[row, 0], pairs[row, 1]), values[row]
    return keys, merged


@compiled
def _encode(
    points: np.ndarray,
    offsets: np.ndarray,
    character_ids: np.ndarray,
    byte_ids: np.ndarray,
    keys: np.ndarray,
    merged: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    ids, spans, size = np.empty(4 * len(points), np.int32), np.empty((len(offsets) - 1, 2), np.int64), 0
    merges = np.empty(_LONGEST_RUN, np.int32)  # what each token of the run and the next one merge into
    for text in range(len(spans)):
        spans[text, 0], at, stop, count = size, offsets[text], offsets[text + 1], 0
        while at < stop and count < _LONGEST_RUN:
            if character_ids[points[at]] == 0:
                size = _spell(points[at], byte_ids, ids, size)
                at += 1
                continue
            ids[size], count = character_ids[points[at]], 1
            while at + count < stop and count < _LONGEST_RUN:
                following = character_ids[points[at + count]]
                slot = slot_of(keys, ids[size + count - 1], following)
                if keys[slot] == 0:
                    break
                merges[count - 1], ids[size + count] = merged[slot], following
                count += 1
            at += count
            size += _merge(ids, size, count, merges, keys, merged) if count > 1 else 1
        spans[text, 1] = size if count < _LONGEST_RUN else -1
    return ids, spans


@inlined
def _merge(
    ids: np.ndarray, first: int, count: int, merges: np.ndarray, keys: np.ndarray, merged: np.ndarray
) -> int:
    """Merges the run of `count` ids from `first` in place, and gives its new length."""
    while True:
        best = -1
        for at in range(count - 1):
            if merges[at] and (best < 0 or merges[at] < merges[best]):
                best = at
        if best < 0:
            return count
        ids[first + best] = merges[best]
        count -= 1
        for at in range(best + 1, count):
            ids[first + at], merges[at] = ids[first + at + 1], merges[at + 1]
        for at in range(max(best - 1, 0), min(best + 1, count - 1)):
            merges[at] = merged[slot_of(keys, ids[first + at], ids[first + at + 1])]


@compiled
def _spell(point: int, byte_ids: np.ndarray, ids: np.ndarray, size: int) -> int:
    """Appends the tokens of a character's UTF-8 bytes, and gives the new size."""
    more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000)
    ids[size] = byte_ids[(0, 0xC0, 0xE0, 0xF0)[more] | point >> 6 * more]
    for nth in range(1, more + 1):
        ids[size + nth] = byte_ids[0x80 | (point >> 6 * (more - nth)) & 0x3F]
    return size + more + 1
