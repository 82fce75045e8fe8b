"""Attention in plain JAX, a block of queries at a time.

A block meets only the keys up to its own end, so most of what the causal mask hides is never computed, and
the backward pass works the scores out again instead of storing them. It serves narrow models on CPUs, GPUs
without a fused kernel, and attention dropout.

The blocks are unrolled: XLA runs independent blocks side by side on a CPU's cores, and a loop one after
the other, at half the speed.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from pangu_jax.kernels.xla.attention import AttentionDropout as Dropout
from pangu_jax.kernels.xla.remat import ATTENTION_OUTPUT

dot = partial(jnp.einsum, preferred_element_type=jnp.float32)


def blocked_attention(
    q: Array, k: Array, v: Array, segments_BT: Array, dropout: Dropout | None = None, block: int | None = None
) -> Array:
    block = block or (128 if q.shape[1] <= 512 else 256)
    heads_first = (x.swapaxes(1, 2) for x in (q * q.shape[-1] ** -0.5, k, v))
    return _attend(block, *heads_first, segments_BT, dropout).swapaxes(1, 2)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(block: int, q: Array, k: Array, v: Array, segments_BT: Array, dropout: Dropout | None) -> Array:
    return _forward(block, q, k, v, segments_BT, dropout)[0]


def _forward(
    block: int, q: Array, k: Array, v: Array, segments_BT: Array, dropout: Dropout | None
) -> tuple[Array, Any]:
    outs, log_totals = [], []
    for queries, keys, mask_BHTS, drop in _blocks(block, segments_BT, dropout, keys_first=False):
        scores_BHTS = dot("BHTK,BHSK->BHTS", q[queries], k[keys]) + mask_BHTS
        top_BHT = scores_BHTS.max(-1)
        odds_BHTS = jnp.exp(scores_BHTS - top_BHT[..., None])
        total_BHT = odds_BHTS.sum(-1)
        outs.append(dot("BHTS,BHSK->BHTK", drop(odds_BHTS).astype(v.dtype), v[keys]) / total_BHT[..., None])
        log_totals.append(top_BHT + jnp.log(total_BHT))
    out = checkpoint_name(jnp.concatenate(outs, 2).astype(q.dtype), ATTENTION_OUTPUT)
    log_total = checkpoint_name(jnp.concatenate(log_totals, 2), ATTENTION_OUTPUT)
    return out, (q, k, v, segments_BT, dropout, out, log_total)


def _backward(block: int, saved: Any, d_out: Array) -> tuple[Any, ...]:
    q, k, v, segments_BT, dropout, out, log_total = saved
    mean_BHT = (d_out.astype(jnp.float32) * out).sum(-1)  # of the weights' gradient, under the weights
    k_BHKS = lax.optimization_barrier(k.swapaxes(2, 3))
    dq, dk, dv = [], jnp.zeros(k.shape), jnp.zeros(v.shape)

    def over_all_keys(x_BHSK: Array) -> Array:
        return jnp.pad(x_BHSK, ((0, 0), (0, 0), (0, k.shape[2] - x_BHSK.shape[2]), (0, 0)))

    # Scores are laid out keys first: then no product contracts its left side's rows, which CPUs do slowly.
    for queries, keys, mask_BHST, drop in _blocks(block, segments_BT, dropout, keys_first=True):
        scores_BHST = dot("BHSK,BHTK->BHST", k[keys], q[queries]) + mask_BHST
        weights_BHST = lax.optimization_barrier(jnp.exp(scores_BHST - log_total[queries][:, :, None]))
        d_weights_BHST = drop(dot("BHSK,BHTK->BHST", v[keys], d_out[queries]))
        d_scores_BHST = (weights_BHST * (d_weights_BHST - mean_BHT[queries][:, :, None])).astype(q.dtype)
        dq.append(dot("BHKS,BHST->BHKT", k_BHKS[..., keys[-1]], d_scores_BHST))
        dk += over_all_keys(dot("BHST,BHTK->BHSK", d_scores_BHST, q[queries]))
        dv += over_all_keys(dot("BHST,BHTK->BHSK", drop(weights_BHST).astype(q.dtype), d_out[queries]))
    return *(d.astype(q.dtype) for d in (jnp.concatenate(dq, 3).swapaxes(2, 3), dk, dv)), None, None


_attend.defvjp(_forward, _backward)


def _blocks(
    block: int, segments_BT: Array, dropout: Dropout | None, keys_first: bool
) -> Iterator[tuple[Any, Any, Array, Callable[[Array], Array]]]:
    """For each block: indices of its queries and its keys, a mask to add to its scores, and its dropout."""
    length = segments_BT.shape[1]
    across_keys, across_queries = (-2, -1) if keys_first else (-1, -2)
    for start in range(0, length, block):
        end = min(start + block, length)
        query = jnp.expand_dims(jnp.arange(start, end), across_keys)
        key = jnp.expand_dims(jnp.arange(end), across_queries)
        documents = jnp.expand_dims(segments_BT[:, start:end], across_keys)
        visible = (documents == jnp.expand_dims(segments_BT[:, :end], across_queries)) & (query >= key)
        # The barrier makes XLA build it once for all heads.
        mask = lax.optimization_barrier(jnp.where(visible, jnp.float32(0), -1e30)[:, None])

        def drop(x: Array, query: Array = query, key: Array = key) -> Array:
            return x if dropout is None else dropout.attention_weights(x, query, key, length)

        yield jnp.s_[:, :, start:end], jnp.s_[:, :, :end], mask, drop
