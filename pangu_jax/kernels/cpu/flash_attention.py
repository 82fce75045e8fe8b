"""Attention that keeps its scores in the CPU's cache, and skips the keys that are masked.

A task is one head of one row. Sixteen queries at a time lie across the lanes and meet the keys four by four.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from pangu_jax.kernels.cpu import lanes
from pangu_jax.kernels.cpu.calls import launch_pooled, operand, result, size
from pangu_jax.kernels.cpu.compiling import compiled
from pangu_jax.kernels.cpu.lanes import WIDTH
from pangu_jax.kernels.xla.remat import ATTENTION_OUTPUT

LOG2_E = math.log2(math.e)


def attend(q: Array, k: Array, v: Array, segments_BT: Array) -> Array:
    """T and K are multiples of 16."""
    return _attend(*(x.astype(jnp.float32) for x in (q, k, v)), segments_BT).astype(q.dtype)


@jax.custom_vjp
def _attend(q: Array, k: Array, v: Array, segments_BT: Array) -> Array:
    return _forward(q, k, v, segments_BT)[0]


def _forward(q: Array, k: Array, v: Array, segments_BT: Array) -> tuple[Array, Any]:
    rows, length, heads, _ = q.shape
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (q.shape, (rows, heads, length))]
    found = launch_pooled(_forward_task, rows * heads, shapes, q, k, v, segments_BT)
    out, log_total_BHT = (checkpoint_name(x, ATTENTION_OUTPUT) for x in found)
    return out, (q, k, v, segments_BT, out, log_total_BHT)


def _backward(saved: Any, d_out: Array) -> tuple[Any, ...]:
    shape = jax.ShapeDtypeStruct(d_out.shape, jnp.float32)
    return *launch_pooled(_backward_task, shape.shape[0] * shape.shape[2], [shape] * 3, *saved, d_out), None


_attend.defvjp(_forward, _backward)


def _forward_task(frame: int, task: int) -> bool:
    length, width = size(frame, 1, 1), size(frame, 1, 3)
    q, k, v = _read_head(frame, task, 1), _read_head(frame, task, 2), _read_head(frame, task, 3)
    starts, log_totals = _document_starts(frame, task), result(frame, 1, np.float32)
    out, odds = np.empty_like(q), np.empty(length * WIDTH, np.float32)
    for query in range(0, length, WIDTH):
        keys = int(starts[query]) // 4 * 4, query + WIDTH
        _dot_each(k, keys, q, query, width, LOG2_E / math.sqrt(width), odds)
        top, total = _mask(odds, keys, starts, query), lanes.splat(0)
        for at in range(keys[0] * WIDTH, keys[1] * WIDTH, WIDTH):
            values = lanes.exp2(lanes.load(odds, at) - top)
            lanes.store(odds, at, values)
            total = total + values
        _sum_over_keys(odds, keys, v, width, lanes.splat(1) / total, out, query)
        lanes.store(log_totals, task * length + query, top + lanes.log2(total))
    _write_head(frame, task, 0, out)
    return True


def _backward_task(frame: int, task: int) -> bool:
    length, width = size(frame, 1, 1), size(frame, 1, 3)
    q, k, v = _read_head(frame, task, 1), _read_head(frame, task, 2), _read_head(frame, task, 3)
    out, log_totals, d_out = (
        _read_head(frame, task, 5),
        operand(frame, 6, np.float32),
        _read_head(frame, task, 7),
    )
    starts, scale = _document_starts(frame, task), 1 / math.sqrt(width)
    dq, dk, dv = np.empty_like(q), np.zeros_like(q), np.zeros_like(q)
    weights, d_scores = np.empty(length * WIDTH, np.float32), np.empty(length * WIDTH, np.float32)
    means = np.empty(length, np.float32)  # of the weights' gradient, under the weights
    for query in range(length):
        products = lanes.splat(0)
        for at in range(query * width, (query + 1) * width, WIDTH):
            products = products + lanes.load(out, at) * lanes.load(d_out, at)
        means[query] = lanes.total(products) * scale
    for query in range(0, length, WIDTH):
        keys = int(starts[query]) // 4 * 4, query + WIDTH
        _dot_each(k, keys, q, query, width, LOG2_E * scale, weights)
        _mask(weights, keys, starts, query)
        _dot_each(v, keys, d_out, query, width, scale, d_scores)
        log_total, mean = lanes.load(log_totals, task * length + query), lanes.load(means, query)
        for at in range(keys[0] * WIDTH, keys[1] * WIDTH, WIDTH):
            values = lanes.exp2(lanes.load(weights, at) - log_total)
            lanes.store(weights, at, values)
            lanes.store(d_scores, at, values * (lanes.load(d_scores, at) - mean))
        _sum_over_keys(d_scores, keys, k, width, lanes.splat(1), dq, query)
        _add_over_queries(d_scores, keys, q, query, width, dk)
        _add_over_queries(weights, keys, d_out, query, width, dv)
    _write_head(frame, task, 0, dq)
    _write_head(frame, task, 1, dk)
    _write_head(frame, task, 2, dv)
    return True


@compiled
def _dot_each(
    by_key: np.ndarray, keys: Any, by_query: np.ndarray, query: int, width: int, scale: float, out: np.ndarray
) -> None:
    across = np.empty(width * WIDTH, np.float32)
    for t in range(WIDTH):
        for k in range(width):
            across[k * WIDTH + t] = by_query[(query + t) * width + k] * np.float32(scale)
    rows = 0, width, 2 * width, 3 * width
    for key in range(keys[0], keys[1], 4):
        tile = lanes.float_tile(rows, (0,))
        for k in range(width):
            tile = lanes.add_outer(tile, by_key, rows, key * width + k, across, (0,), k * WIDTH)
        for n in range(4):
            lanes.store(out, (key + n) * WIDTH, tile[n])


@compiled
def _mask(scores: np.ndarray, keys: Any, starts: np.ndarray, query: int) -> Any:
    """Masks the keys that come after a query or before its document. Returns each lane's maximum."""
    first, last = lanes.load(starts, query), lanes.load(np.arange(WIDTH).astype(np.float32), 0) + query
    top = lanes.splat(-np.inf)
    for key in range(keys[0], keys[1]):
        values = lanes.load(scores, key * WIDTH)
        if not starts[query + WIDTH - 1] <= key <= query:
            outside = lanes.maximum(first - key, lanes.splat(key) - last)
            values = values - lanes.maximum(outside, lanes.splat(0)) * 1e30
            lanes.store(scores, key * WIDTH, values)
        top = lanes.maximum(top, values)
    return top


@compiled
def _sum_over_keys(
    weights: np.ndarray, keys: Any, by_key: np.ndarray, width: int, factors: Any, out: np.ndarray, query: int
) -> None:
    across = np.zeros(width * WIDTH, np.float32)
    for first in range(keys[0], keys[1], 64):  # as many keys as stay in the L1 cache
        for k in range(0, width, 4):
            tile = lanes.float_tile((0, 1, 2, 3), (0,))
            for key in range(first, min(first + 64, keys[1])):
                tile = lanes.add_outer(
                    tile, by_key, (0, 1, 2, 3), key * width + k, weights, (0,), key * WIDTH
                )
            for n in range(4):
                lanes.store(across, (k + n) * WIDTH, lanes.load(across, (k + n) * WIDTH) + tile[n] * factors)
    for t in range(WIDTH):
        for k in range(width):
            out[(query + t) * width + k] = across[k * WIDTH + t]


@compiled
def _add_over_queries(
    weights: np.ndarray, keys: Any, by_query: np.ndarray, query: int, width: int, sums: np.ndarray
) -> None:
    rows = 0, WIDTH, 2 * WIDTH, 3 * WIDTH
    for key in range(keys[0], keys[1], 4):
        for k in range(0, width, WIDTH):
            tile = lanes.float_tile(rows, (0,))
            for t in range(WIDTH):
                at = (query + t) * width + k
                tile = lanes.add_outer(tile, weights, rows, key * WIDTH + t, by_query, (0,), at)
            for n in range(4):
                lanes.store(sums, (key + n) * width + k, lanes.load(sums, (key + n) * width + k) + tile[n])


@compiled
def _document_starts(frame: int, task: int) -> np.ndarray:
    length, row = size(frame, 1, 1), task // size(frame, 1, 2)
    segments, starts = operand(frame, 4, np.int32)[row * length :], np.zeros(length, np.float32)
    for t in range(1, length):
        starts[t] = starts[t - 1] if segments[t] == segments[t - 1] else t
    return starts


@compiled
def _read_head(frame: int, task: int, number: int) -> np.ndarray:
    """[T, K], flat."""
    whole, (first, stride, length, width) = operand(frame, number, np.float32), _head_place(frame, task)
    head = np.empty(length * width, np.float32)
    for t in range(length):
        for k in range(0, width, WIDTH):
            lanes.prefetch(whole, (first + k,), (t + 8) * stride)
            lanes.store(head, t * width + k, lanes.load(whole, first + t * stride + k))
    return head


@compiled
def _write_head(frame: int, task: int, number: int, head: np.ndarray) -> None:
    whole, (first, stride, length, width) = result(frame, number, np.float32), _head_place(frame, task)
    for t in range(length):
        for k in range(0, width, WIDTH):
            lanes.prefetch(whole, (first + k,), (t + 8) * stride)
            lanes.store(whole, first + t * stride + k, lanes.load(head, t * width + k))


@compiled
def _head_place(frame: int, task: int) -> tuple[int, int, int, int]:
    length, heads, width = size(frame, 1, 1), size(frame, 1, 2), size(frame, 1, 3)
    return (task // heads * length * heads + task % heads) * width, heads * width, length, width
