"""The collectives inside a step, written out for a `shard_map` in which every mesh axis is manual."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from partitioning.plan import MOST_16_BIT_TERMS, Plan, divisors
from partitioning.rules import AXIS_RULES, DATA, MESH_AXES, TENSOR, WeightSpec, mesh_shape


@dataclass(frozen=True)
class TensorCollectives:
    """What the model is handed under tensor and sequence parallelism.

    An all-gather and a reduce-scatter are each other's transpose, so the backward pass is right without JAX's
    tracking of replicated values, which the fused kernels do not support. `sum` and `max` are for the loss,
    which writes its own gradient: do not differentiate through them.
    """

    def index(self) -> Array:
        return lax.axis_index(TENSOR)

    def split_sequence(self, x: Array) -> Array:
        size = x.shape[1] // lax.axis_size(TENSOR)
        return lax.dynamic_slice_in_dim(x, self.index() * size, size, axis=1)

    def all_gather(self, x: Array) -> Array:
        return lax.all_gather(x, AXIS_RULES["sequence"], axis=1, tiled=True)

    def reduce_scatter(self, x: Array) -> Array:
        return lax.psum_scatter(x, AXIS_RULES["sequence"], scatter_dimension=1, tiled=True)

    def sum(self, x: Array) -> Array:
        return lax.psum(x, TENSOR)

    def max(self, x: Array) -> Array:
        return lax.pmax(x, TENSOR)


def gather_weight(plan: Plan, spec: WeightSpec, shard: Array) -> Array:
    """The all-gather of ZeRO and FSDP, for a stack of layers or for one."""
    axis = data_axis(plan, spec)
    return shard if axis is None else lax.all_gather(shard, DATA, axis=axis % shard.ndim, tiled=True)


def scatter_gradient(plan: Plan, spec: WeightSpec, gradient: Array, dtype: DTypeLike) -> Array:
    """The reduce-scatter that reverses `gather_weight`. It sums in `dtype`, and gives float32.

    In 16 bits, a long ring would lose terms. So it sums only among neighbours, and `finish_scatter` does the
    rest once a step, when there is far less to send.
    """
    return _scatter(plan, spec, gradient.astype(dtype), _neighbours(plan, dtype))


def finish_scatter(plan: Plan, spec: WeightSpec, gradient: Array, dtype: DTypeLike) -> Array:
    groups = _neighbours(plan, dtype)
    if len(groups) == 1 or data_axis(plan, spec) is None:
        return gradient
    shard = _scatter(
        plan, spec, gradient.astype(dtype if len(groups) <= MOST_16_BIT_TERMS else jnp.float32), groups.T
    )
    # Two rings leave the shards in another order than one would, so each goes on to its owner.
    return lax.ppermute(shard, DATA, [(int(holder), owner) for owner, holder in enumerate(groups.T.flat)])


def _neighbours(plan: Plan, dtype: DTypeLike) -> np.ndarray:
    """[groups, members] of the data axis."""
    most = plan.data if jnp.dtype(dtype) == jnp.float32 else MOST_16_BIT_TERMS
    return np.arange(plan.data).reshape(-1, max(n for n in divisors(plan.data) if n <= most))


def _scatter(plan: Plan, spec: WeightSpec, x: Array, groups: np.ndarray) -> Array:
    if (axis := data_axis(plan, spec)) is not None:
        among = groups.tolist() if len(groups) > 1 else None
        x = lax.psum_scatter(x, DATA, scatter_dimension=axis % x.ndim, axis_index_groups=among, tiled=True)
    return x.astype(jnp.float32)


def sum_over_copies(plan: Plan, spec: WeightSpec, gradient: Array) -> Array:
    """Each copy of a weight met other rows, positions or layers, so its gradient is one term of the sum."""
    copies = tuple(
        axis for axis in MESH_AXES if axis not in spec.mesh_axes(plan) and mesh_shape(plan)[axis] > 1
    )
    return lax.psum(gradient, copies)


def data_axis(plan: Plan, spec: WeightSpec) -> int | None:
    """Counted from the end, so that it is the same for a stack of layers and for one."""
    axes = spec.mesh_axes(plan)
    return axes.index(DATA) - len(axes) if DATA in axes and plan.data > 1 else None
