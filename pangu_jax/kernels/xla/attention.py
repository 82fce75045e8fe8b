"""Causal attention within documents: the definition, and cuDNN's fused kernel.

Every attention kernel takes queries, keys and values [B, T, H, K], and segment ids [B, T].
Only those that can apply dropout accept it.
"""

from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array


class AttentionDropout(Protocol):
    def attention_weights(self, x_BHTS: Array, query: Array, key: Array, seq_len: int) -> Array: ...


def plain_attention(
    q: Array, k: Array, v: Array, segments_BT: Array, dropout: AttentionDropout | None = None
) -> Array:
    place_T = jnp.arange(q.shape[1])
    scores_BHTS = jnp.einsum("BTHK,BSHK->BHTS", q, k, preferred_element_type=jnp.float32)
    visible_BHTS = _same_document(segments_BT) & (place_T[:, None] >= place_T)
    weights_BHTS = jax.nn.softmax(jnp.where(visible_BHTS, scores_BHTS * q.shape[-1] ** -0.5, -jnp.inf))
    if dropout is not None:
        weights_BHTS = dropout.attention_weights(weights_BHTS, place_T[:, None], place_T, len(place_T))
    return jnp.einsum("BHTS,BSHK->BTHK", weights_BHTS.astype(v.dtype), v)


def cudnn_attention(q: Array, k: Array, v: Array, segments_BT: Array) -> Array:
    mask = _same_document(segments_BT)
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True, implementation="cudnn")


def _same_document(segments_BT: Array) -> Array:
    return segments_BT[:, None, :, None] == segments_BT[:, None, None, :]
