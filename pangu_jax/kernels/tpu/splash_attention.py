"""JAX's splash attention, with a causal mask and a segment for each document."""

import jax
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from pangu_jax.kernels.xla.remat import ATTENTION_OUTPUT


def attend(q: Array, k: Array, v: Array, segments_BT: Array, interpret: bool = False) -> Array:
    """T is a multiple of 128."""
    _, length, heads, head_size = q.shape
    tile = next(size for size in (512, 256, 128) if length % size == 0)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((length, length))] * heads),
        block_sizes=splash.BlockSizes(
            block_q=tile, block_kv=tile, block_q_dkv=tile, block_kv_dkv=tile, use_fused_bwd_kernel=True
        ),
        residual_checkpoint_name=ATTENTION_OUTPUT,
        interpret=interpret,
    )
    heads_first = (x.swapaxes(1, 2) for x in (q * head_size**-0.5, k, v))  # the kernel does not scale
    return jax.vmap(kernel)(*heads_first, splash.SegmentIds(segments_BT, segments_BT)).swapaxes(1, 2)
