"""From hidden states to logits and the loss, through the tied word embedding.

The logits of a whole batch would be the largest array of a step, so they exist for one block of tokens at
a time, and that block's gradient is taken at once.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pangu_jax.model.network import PanGu


def logits(model: PanGu, table_VD: Array, hidden: Array) -> Array:
    """Float32 logits over this shard's part of the vocabulary. Rows that only pad the table get -inf."""
    hidden_ND = hidden.reshape(-1, hidden.shape[-1])
    scores = model.kernels.product(hidden_ND, table_VD.astype(hidden.dtype), 1, 1)
    scores = scores.reshape(*hidden.shape[:-1], -1)
    if len(table_VD) == model.config.vocab_size:
        return scores
    return jnp.where(_own_ids(model, table_VD) < model.config.vocab_size, scores, -jnp.inf)


def target_logprobs(model: PanGu, table_VD: Array, hidden_BTD: Array, targets_BT: Array) -> Array:
    table_VD = table_VD.astype(hidden_BTD.dtype)
    blocks = _in_blocks(model, hidden_BTD, targets_BT)
    logprobs = lax.map(lambda block: _softmax(model, table_VD, *block)[0], blocks)
    return logprobs.ravel()[: targets_BT.size].reshape(targets_BT.shape)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def cross_entropy(
    model: PanGu, table_VD: Array, hidden_BTD: Array, targets_BT: Array, weights_BT: Array
) -> Array:
    """The weighted sum of the tokens' losses. Every shard returns all of it, and gets its own gradient."""
    return -(target_logprobs(model, table_VD, hidden_BTD, targets_BT) * weights_BT).sum()


def _loss_and_gradients(
    model: PanGu, table_VD: Array, hidden_BTD: Array, targets_BT: Array, weights_BT: Array
) -> tuple[Array, tuple[Array, Array]]:
    dtype = hidden_BTD.dtype
    narrow_VD = table_VD.astype(dtype)

    def add_block(d_table_VD: Array, block: tuple[Array, ...]) -> tuple[Array, Any]:
        hidden_ND, targets_N, weights_N = block
        logprobs_N, probabilities_NV = _softmax(model, narrow_VD, hidden_ND, targets_N)
        is_target_NV = _own_ids(model, table_VD) == targets_N[:, None]
        d_logits_NV = ((probabilities_NV - is_target_NV) * weights_N[:, None]).astype(dtype)
        d_hidden_ND = model.kernels.product(d_logits_NV, narrow_VD, 1, 0, dtype)
        d_table_VD += model.kernels.product(d_logits_NV, hidden_ND, 0, 0)
        return d_table_VD, (-(logprobs_N * weights_N).sum(), d_hidden_ND)

    blocks = _in_blocks(model, hidden_BTD, targets_BT, weights_BT)
    d_table_VD, by_block = lax.scan(add_block, jnp.zeros(table_VD.shape), blocks)
    losses, d_hidden = by_block
    d_hidden_BTD = d_hidden.reshape(-1, hidden_BTD.shape[-1])[: targets_BT.size].reshape(hidden_BTD.shape)
    return losses.sum(), (d_table_VD.astype(table_VD.dtype), d_hidden_BTD)


def scale_gradients(_: PanGu, gradients: Any, d_loss: Array) -> tuple[Any, ...]:
    """The backward pass of a loss whose forward pass already took the gradients."""
    return *jax.tree.map(lambda d: (d * d_loss).astype(d.dtype), gradients), None, None


cross_entropy.defvjp(_loss_and_gradients, scale_gradients)


def _softmax(model: PanGu, table_VD: Array, hidden_ND: Array, targets_N: Array) -> tuple[Array, Array]:
    """The targets' log-probabilities, and the probabilities of this shard's ids."""
    across = model.collectives
    logits_NV = logits(model, table_VD, hidden_ND)
    log_total_N = model.kernels.log_sum_exp(logits_NV)
    top_N = across.max(log_total_N)
    own_N = targets_N - across.index() * len(table_VD)
    target_N = logits_NV.at[jnp.arange(len(own_N)), own_N].get(
        mode="fill", fill_value=0, wrap_negative_indices=False
    )
    target_N, total_N = across.sum(jnp.stack([target_N, jnp.exp(log_total_N - top_N)]))
    log_total_N = top_N + jnp.log(total_N)
    return target_N - log_total_N, jnp.exp(logits_NV - log_total_N[:, None])


def _own_ids(model: PanGu, table_VD: Array) -> Array:
    return model.collectives.index() * len(table_VD) + jnp.arange(len(table_VD))


def _in_blocks(model: PanGu, *arrays_BT: Array) -> tuple[Array, ...]:
    """[B, T, ...] as [blocks, N, ...], with zeros to fill the last block."""
    tokens = arrays_BT[0].shape[0] * arrays_BT[0].shape[1]
    blocks = -(-tokens // model.kernels.logit_rows)
    size = -(-tokens // blocks)

    def split(x: Array) -> Array:
        x = x.reshape(tokens, *x.shape[2:])
        x = jnp.pad(x, [(0, blocks * size - tokens)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(blocks, size, *x.shape[1:])

    return tuple(map(split, arrays_BT))
