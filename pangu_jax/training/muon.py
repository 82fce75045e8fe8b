"""Muon's step for one matrix: its momentum, with every singular value moved near 1.

A gradient is dominated by a few directions. Levelling them lets the others learn at the same pace.
"""

import jax.numpy as jnp
from jax import Array

from pangu_jax.model.network import PanGu
from partitioning.rules import WeightSpec

ROUNDS = 5
# A round turns a singular value s into As + Bs³ + Cs⁵ (Jordan et al., 2024).
A, B, C = 3.4445, -4.7750, 2.0315
NORM_EPSILON = 1e-7
ADAM_RMS = 0.2  # the usual size of Adam's updates; matching it lets the two share a rate (Liu et al., 2025)


def orthogonalized(model: PanGu, spec: WeightSpec, matrix: Array) -> Array:
    """`matrix` is one tensor shard. The Gram matrix is taken on the uncut side, and is the shards' sum."""
    product, dtype, shards = model.kernels.product, model.dtype, model.collectives
    long = int(spec.axes[1] == "embed")
    x = (matrix / (jnp.sqrt(shards.sum(jnp.sum(matrix**2))) + NORM_EPSILON)).astype(dtype)
    for _ in range(ROUNDS):
        # Each shard takes some of the columns, as in a layer it takes some of the sequence.
        columns = shards.reduce_scatter(product(x, x, long, long, dtype))
        squared = product(shards.all_gather(columns), columns, 1, 0, dtype)
        mixer = shards.all_gather(B * columns + C * squared)
        x = A * x + (product(mixer, x, 1, 0, dtype) if long else product(x, mixer, 1, 0, dtype))
    return x.astype(jnp.float32) * ADAM_RMS * max(spec.shape[1:]) ** 0.5
