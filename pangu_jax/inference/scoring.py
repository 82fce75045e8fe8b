"""Log-probabilities of many sequences, with each prefix that they share computed once and no padding.

The sequences form a tree of tokens. Its nodes are numbered depth first and fed to the model in that order,
so all that a step needs from earlier steps is the path from the root to its first node.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import NamedTuple

import numpy as np

from input_pipeline.io.errors import UserError
from pangu_jax.inference.batch import Batch
from pangu_jax.inference.decoder import Decoder
from pangu_jax.inference.kv_cache import common_length
from pangu_jax.inference.sampler import logprobs_of


class Scored(NamedTuple):
    ids: np.ndarray  # at most one more than the model has positions
    start: int  # the first token to score: at least 1, and not past the last


class Tree(NamedTuple):
    ids: np.ndarray  # by node
    depths: np.ndarray
    ends: np.ndarray  # the first node after each node's descendants
    predictors: list[np.ndarray]  # for each sequence, the node before each of its scored tokens


def score_tree(
    decoder: Decoder, items: Sequence[Scored], slots: np.ndarray, cancelled: threading.Event
) -> list[np.ndarray]:
    """The log-probabilities of each item's `ids[start:]`. `slots` must hold a whole path and one step."""
    if not items:
        return []
    tree = _prefix_tree(items)
    nodes, targets = np.concatenate(tree.predictors), np.concatenate([ids[start:] for ids, start in items])
    by_node = np.argsort(nodes, kind="stable")
    nodes, logprobs = nodes[by_node], np.zeros(len(nodes), np.float32)
    listed = listed_slots = np.zeros(0, np.intp)
    for first in range(0, len(tree.ids), decoder.max_tokens):
        if cancelled.is_set():
            raise CancelledError
        new = np.arange(first, min(first + decoder.max_tokens, len(tree.ids)))
        on_path = tree.ends[listed] > first
        listed, kept = np.concatenate([listed[on_path], new]), listed_slots[on_path]
        listed_slots = np.concatenate([kept, np.setdiff1d(slots, kept, assume_unique=True)[: len(new)]])
        asked = slice(*np.searchsorted(nodes, [first, new[-1] + 1]))
        wanted, rows = np.unique(nodes[asked] - first, return_inverse=True)
        shift = len(kept) - first  # from a new node's number to its place in this step's list
        batch = Batch(
            tree.ids[new], tree.depths[new], new + shift, wanted, listed_slots, tree.ends[listed] + shift
        )
        logprobs[by_node[asked]] = logprobs_of(decoder.step(batch), rows, targets[by_node[asked]])
    return np.split(logprobs, np.cumsum([len(nodes) for nodes in tree.predictors[:-1]], dtype=int))


def sliding_windows(context: np.ndarray, continuation: np.ndarray, seq_len: int) -> list[Scored]:
    """Past the model's context, each token is scored with at least half a context before it."""
    if len(continuation) and not len(context):
        raise UserError("a continuation needs a context of at least one token")
    ids, start, windows = np.concatenate([context, continuation]), len(context), []
    while start < len(ids):
        stop = min(max(start + seq_len // 2, seq_len + 1), len(ids))
        first = max(stop - seq_len - 1, 0)
        windows.append(Scored(ids[first:stop], start - first))
        start = stop
    return windows


def in_tree_order(sequences: Sequence[np.ndarray]) -> list[int]:
    """Sequences that start alike become neighbours."""
    return sorted(range(len(sequences)), key=lambda n: sequences[n].astype(">i4").tobytes())


def _prefix_tree(items: Sequence[Scored]) -> Tree:
    inputs = [item.ids[:-1] for item in items]
    ids, depths, ends = np.zeros((3, sum(map(len, inputs))), np.int32)
    predictors = {}
    count, previous, path = 0, inputs[0][:0], np.zeros(0, np.intp)
    for n in in_tree_order(inputs):
        shared = common_length(inputs[n], previous)
        ends[path[shared:]] = count
        new = np.arange(count, count + len(inputs[n]) - shared)
        ids[new], depths[new] = inputs[n][shared:], np.arange(shared, len(inputs[n]))
        count, previous, path = count + len(new), inputs[n], np.concatenate([path[:shared], new])
        predictors[n] = path[items[n].start - 1 :].copy()
    ends[path] = count
    return Tree(ids[:count], depths[:count], ends[:count], [predictors[n] for n in range(len(items))])
