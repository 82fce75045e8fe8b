"""Attention straight from the cache's slots, over the keys that are seen and no others.

A task is one head of up to sixteen tokens. A token that shares no key with its neighbours, as in decoding,
has its head's numbers across the lanes. Tokens of one prompt or tree have a lane each.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pangu_jax.kernels.cpu import lanes
from pangu_jax.kernels.cpu.calls import launch, operand, result, size
from pangu_jax.kernels.cpu.compiling import compiled
from pangu_jax.kernels.cpu.lanes import WIDTH
from pangu_jax.kernels.xla.paged_attention import AttentionMetadata, KVCache

LOG2_E = math.log2(math.e)
PREFETCH_KEYS = 16  # how far ahead


def attend(q_NHK: Array, cache: KVCache, layer: ArrayLike, metadata: AttentionMetadata) -> Array:
    tasks, out = q_NHK.shape[1] * -(-len(q_NHK) // WIDTH), jax.ShapeDtypeStruct(q_NHK.shape, jnp.float32)
    return launch(
        _kernel, cache.keys.dtype, tasks, out, q_NHK, *cache, jnp.asarray(layer, jnp.int32), *metadata
    )


def _kernel(lane_type: Any) -> Callable[[int, int], bool]:
    def kernel(frame: int, task: int) -> bool:
        _task(frame, task, operand(frame, 2, lane_type), operand(frame, 3, lane_type))
        return True

    return kernel


@compiled
def _task(frame: int, task: int, keys: np.ndarray, values: np.ndarray) -> None:
    q, out, layer = (
        operand(frame, 1, np.float32),
        result(frame, 0, np.float32),
        operand(frame, 4, np.int32)[0],
    )
    places, real = operand(frame, 5, np.int32), operand(frame, 6, np.int32)[0]
    slots, until = operand(frame, 7, np.int32), operand(frame, 8, np.int32)
    tokens, heads, width = size(frame, 1, 0), size(frame, 1, 1), size(frame, 1, 2)
    head, block = divmod(task, -(-tokens // WIDTH))
    token, end = block * WIDTH, min((block + 1) * WIDTH, tokens)
    for padding in range(max(token, real), end):
        for k in range(0, width, WIDTH):
            lanes.store(out, (padding * heads + head) * width + k, lanes.splat(0))

    first_slot, root = (layer * heads + head) * size(frame, 2, 2), 0
    while token < min(end, real):
        while until[root] <= places[token]:
            root += 1
        last = token
        while last + 1 < min(end, real) and places[last + 1] < until[root]:
            last += 1
        # The entries that any of these tokens sees, and where their numbers are.
        entries, count = np.empty(places[last] + 1 - root, np.int64), 0
        offsets = np.empty_like(entries)
        for entry in range(root, places[last] + 1):
            entries[count], offsets[count] = entry, (first_slot + slots[entry]) * width
            count += until[entry] > places[token]
        at = (token * heads + head) * width
        if last == token:
            _single_query(q, keys, values, offsets[:count], out, at, width)
        else:
            seen = places[token : last + 1], entries, until
            _query_block(q, keys, values, offsets[:count], out, at, heads * width, width, seen)
        token = last + 1


@compiled
def _single_query(
    q: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    offsets: np.ndarray,
    out: np.ndarray,
    at: int,
    width: int,
) -> None:
    count = len(offsets)
    odds = np.full(-(-count // WIDTH) * WIDTH, -np.inf, np.float32)
    for s in range(count):
        products = lanes.splat(0)
        for k in range(0, width, WIDTH):
            lanes.prefetch(keys, (offsets[min(s + PREFETCH_KEYS, count - 1)],), k)
            lanes.prefetch(values, (offsets[s],), k)
            products = products + lanes.load(q, at + k) * lanes.load(keys, offsets[s] + k)
        odds[s] = lanes.total(products)
    total = lanes.total(_exponentiate(odds, lanes.splat(lanes.largest(_lane_maxima(odds))), width))
    for k in range(0, width, WIDTH):
        tile = lanes.float_tile((0,), (0,))
        for s in range(count):
            tile = lanes.add_outer(tile, odds, (0,), s, values, (offsets[s],), k)
        lanes.store(out, at + k, tile[0] * (1 / total))


@compiled
def _query_block(
    q: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    offsets: np.ndarray,
    out: np.ndarray,
    at: int,
    stride: int,
    width: int,
    seen: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> None:
    (places, entries, until), count = seen, len(offsets)
    across, four_keys = np.zeros(width * WIDTH, np.float32), np.empty(4 * width, np.float32)
    for t in range(len(places)):
        for k in range(width):
            across[k * WIDTH + t] = q[at + t * stride + k]

    odds, rows = np.empty((count + 3) * WIDTH, np.float32), (0, width, 2 * width, 3 * width)
    for s in range(0, count, 4):
        for n in range(4):
            for k in range(0, width, WIDTH):
                lanes.store(four_keys, n * width + k, lanes.load(keys, offsets[min(s + n, count - 1)] + k))
        tile = lanes.float_tile(rows, (0,))
        for k in range(width):
            tile = lanes.add_outer(tile, four_keys, rows, k, across, (0,), k * WIDTH)
        for n in range(4):
            lanes.store(odds, (s + n) * WIDTH, tile[n])
    for s in range(count):
        if entries[s] > places[0] or until[entries[s]] <= places[-1]:
            for t in range(len(places)):
                if not entries[s] <= places[t] < until[entries[s]]:
                    odds[s * WIDTH + t] = -np.inf

    odds, totals = odds[: count * WIDTH], np.empty(WIDTH, np.float32)
    lanes.store(totals, 0, _exponentiate(odds, _lane_maxima(odds), width))
    for k in range(0, width, WIDTH):
        for t in range(0, len(places), 4):
            tile = lanes.float_tile(rows, (0,))
            for s in range(count):
                tile = lanes.add_outer(tile, odds, (0, 1, 2, 3), s * WIDTH + t, values, (offsets[s],), k)
            for n in range(min(4, len(places) - t)):
                lanes.store(out, at + (t + n) * stride + k, tile[n] * (1 / totals[t + n]))


@compiled
def _lane_maxima(scores: np.ndarray) -> Any:
    maxima = lanes.splat(-np.inf)
    for at in range(0, len(scores), WIDTH):
        maxima = lanes.maximum(maxima, lanes.load(scores, at))
    return maxima


@compiled
def _exponentiate(scores: np.ndarray, maxima: Any, width: int) -> Any:
    """Turns scores into unnormalised softmax weights, in place, and returns each lane's sum."""
    sums, scale = lanes.splat(0), LOG2_E / math.sqrt(width)
    for at in range(0, len(scores), WIDTH):
        odds = lanes.exp2((lanes.load(scores, at) - maxima) * scale)
        lanes.store(scores, at, odds)
        sums = sums + odds
    return sums
