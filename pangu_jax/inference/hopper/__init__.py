"""Decoding a compressed model on an H100 or H200.

A layer takes under a tenth of a millisecond, so nothing may wait for the host: attention loops over its keys
inside one kernel, and each step is queued before the last has ended.
"""

import jax.numpy as jnp

from pangu_jax.inference.backend import Backend
from pangu_jax.kernels.choice import CUBLAS_ALONE
from pangu_jax.kernels.hopper import decode_attention as attention
from pangu_jax.kernels.hopper import decode_matmul as matrices

SIDE_BY_SIDE = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}  # queries, keys and values

BACKEND = Backend(
    matrices.Streamed,
    attention.attend,
    compiler_options=CUBLAS_ALONE | SIDE_BY_SIDE,
    look=attention.look,
    narrow_cache=jnp.bfloat16,
    layers_a_turn=4,
    steps_ahead=1,
)
