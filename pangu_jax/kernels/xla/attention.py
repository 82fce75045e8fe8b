"""Causal attention within documents: the definition, and the fused kernels of CPUs, GPUs and TPUs.

Every kernel takes queries, keys and values [B, T, H, K], segment ids [B, T] and dropout or None.
"""

import jax
import jax.numpy as jnp
from jax import Array

from pangu_jax.model.dropout import Dropout

SPLASH_TILE = 128
SPLASH_RESIDUALS = "splash_residuals"


def plain_attention(q: Array, k: Array, v: Array, segments_BT: Array, dropout: Dropout | None) -> Array:
    place_T = jnp.arange(q.shape[1])
    scores_BHTS = (
        jnp.einsum("BTHK,BSHK->BHTS", q, k, preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5
    )
    visible_BHTS = _same_document(segments_BT) & (place_T[:, None] >= place_T)
    weights_BHTS = jax.nn.softmax(jnp.where(visible_BHTS, scores_BHTS, -jnp.inf))
    if dropout is not None:
        weights_BHTS = dropout.attention_weights(weights_BHTS, place_T[:, None], place_T, len(place_T))
    return jnp.einsum("BHTS,BSHK->BTHK", weights_BHTS.astype(v.dtype), v)


def flash_attention(q: Array, k: Array, v: Array, segments_BT: Array, dropout: Dropout | None) -> Array:
    from pangu_jax.kernels.cpu.flash_attention import attend

    _refuse_dropout(dropout)
    return attend(*(x.astype(jnp.float32) for x in (q, k, v)), segments_BT).astype(q.dtype)


def hopper_attention(q: Array, k: Array, v: Array, segments_BT: Array, dropout: Dropout | None) -> Array:
    from pangu_jax.kernels.hopper.flash_attention import attend

    _refuse_dropout(dropout)
    return attend(q, k, v, segments_BT)


def cudnn_attention(q: Array, k: Array, v: Array, segments_BT: Array, dropout: Dropout | None) -> Array:
    _refuse_dropout(dropout)
    mask = _same_document(segments_BT)
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True, implementation="cudnn")


def splash_attention(
    q: Array, k: Array, v: Array, segments_BT: Array, dropout: Dropout | None, interpret: bool = False
) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _refuse_dropout(dropout)
    _, length, heads, head_size = q.shape
    tile = next(size for size in (512, 256, SPLASH_TILE) if length % size == 0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((length, length))] * heads),
        block_sizes=splash.BlockSizes(
            block_q=tile, block_kv=tile, block_q_dkv=tile, block_kv_dkv=tile, use_fused_bwd_kernel=True
        ),
        residual_checkpoint_name=SPLASH_RESIDUALS,
        interpret=interpret,
    )
    heads_first = (x.swapaxes(1, 2) for x in (q * head_size**-0.5, k, v))  # the kernel does not scale
    return jax.vmap(kernel)(*heads_first, splash.SegmentIds(segments_BT, segments_BT)).swapaxes(1, 2)


def _same_document(segments_BT: Array) -> Array:
    return segments_BT[:, None, :, None] == segments_BT[:, None, None, :]


def _refuse_dropout(dropout: Dropout | None) -> None:
    if dropout is not None:
        raise ValueError("fused attention cannot apply model.attention_dropout; use blocked_attention")
