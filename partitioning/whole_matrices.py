"""Work on each layer's matrix as a whole, shared out so that no data shard repeats another's."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from partitioning.placement import Placement
from partitioning.plan import divisors
from partitioning.rules import DATA, WeightSpec


def map_matrices(
    placement: Placement, spec: WeightSpec, work: Callable[[Array], Array], stack: Array, at_once: int
) -> Array:
    """`work` is given one matrix at a time, cut only over the tensor axis, and keeps its shape.

    Matrices go side by side until they hold `at_once` numbers.
    """
    data, axes = placement.plan.data, spec.mesh_axes(placement.plan)

    def each(stack: Array) -> Array:
        together = next(n for n in divisors(len(stack))[::-1] if n == 1 or n * stack[0].size <= at_once)
        return lax.map(work, stack, batch_size=together if together > 1 else None)

    def of_shards(stack: Array) -> Array:
        """The data shards trade their pieces of every layer for every piece of their own layers."""
        padded = jnp.pad(stack, [(0, -len(stack) % data), (0, 0), (0, 0)])
        own = lax.all_to_all(padded, DATA, 0, axes.index(DATA), tiled=True)
        return lax.all_to_all(each(own), DATA, axes.index(DATA), 0, tiled=True)[: len(stack)]

    def of_copies(stack: Array) -> Array:
        if (sharers := math.gcd(len(stack), data)) == 1:
            return each(stack)
        own = stack.reshape(sharers, -1, *stack.shape[1:])[lax.axis_index(DATA) % sharers]
        groups = np.arange(data).reshape(-1, sharers).tolist()
        return lax.all_gather(each(own), DATA, axis_index_groups=groups, tiled=True)

    on_device, where = of_shards if DATA in axes and data > 1 else of_copies, PartitionSpec(*axes)
    return jax.shard_map(on_device, mesh=placement.mesh, in_specs=where, out_specs=where, check_vma=False)(
        stack
    )
