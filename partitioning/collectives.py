"""The collectives inside a step, written out for a `shard_map` in which every mesh axis is manual."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from partitioning.plan import Plan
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
    axis = _data_axis(plan, spec, shard)
    return shard if axis is None else lax.all_gather(shard, DATA, axis=axis, tiled=True)


def scatter_gradient(plan: Plan, spec: WeightSpec, gradient: Array) -> Array:
    """The reduce-scatter that reverses `gather_weight`, summing in float32."""
    axis, gradient = _data_axis(plan, spec, gradient), gradient.astype(jnp.float32)
    return gradient if axis is None else lax.psum_scatter(gradient, DATA, scatter_dimension=axis, tiled=True)


def sum_over_copies(plan: Plan, spec: WeightSpec, gradient: Array) -> Array:
    """Each copy of a weight met other rows, positions or layers, so its gradient is one term of the sum."""
    copies = tuple(
        axis for axis in MESH_AXES if axis not in spec.mesh_axes(plan) and mesh_shape(plan)[axis] > 1
    )
    return lax.psum(gradient, copies)


def _data_axis(plan: Plan, spec: WeightSpec, x: Array) -> int | None:
    axes = spec.mesh_axes(plan)[-x.ndim :]
    return axes.index(DATA) if DATA in axes and plan.data > 1 else None
