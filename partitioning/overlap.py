"""Collectives that run beside computation, and the ways of moving sharded matrices that allow it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from partitioning.collectives import data_axis, gather_weight, scatter_gradient
from partitioning.plan import Plan
from partitioning.rules import WeightSpec
from partitioning.trainable import Tree

S = TypeVar("S")
T = TypeVar("T")


def overlapped(
    communicate: Callable[[S], Any], sent: S, compute: Callable[[T], T], state: T
) -> tuple[Any, T]:
    """Both results. The two barriers leave the scheduler nothing else to put beside the collectives, and
    keep it from joining them with earlier or later ones.
    """
    sent, state = lax.optimization_barrier((sent, state))
    return lax.optimization_barrier((communicate(sent), compute(state)))


@dataclass(frozen=True)
class ShardedMatrices:
    """All-gathers and reduce-scatters of some layers' matrices, whole or a piece at a time.

    Each takes a tree of a layer's weights or a list of them, and leaves biases and norms as they are: those
    are so small that they travel once a step, for all layers together.
    """

    plan: Plan
    specs: Tree  # of the stacked layers
    gradient_dtype: DTypeLike  # in which gradients travel

    @property
    def pieces(self) -> int:
        """Every matrix can be cut into this many, across the axis that `data` does not shard."""
        specs = [spec for spec in jax.tree.leaves(self.specs) if self._is_sharded(spec)]
        return math.gcd(self.plan.pipeline, *(x.shard_shape(self.plan)[self._cut(x)] for x in specs))

    def gather(self, shards: Tree) -> Tree:
        return self._map(lambda spec, shard: gather_weight(self.plan, spec, shard), shards)

    def scatter(self, gradients: Tree) -> Tree:
        return self._map(lambda spec, x: scatter_gradient(self.plan, spec, x, self.gradient_dtype), gradients)

    def empty(self, move: Callable[[Tree], Tree], source: Tree) -> Tree:
        """Room for `move(source)`, which `with_piece` fills."""
        return self._map(
            lambda _, x, moved: jnp.zeros(moved.shape, moved.dtype), source, jax.eval_shape(move, source)
        )

    def piece(self, whole: Tree, nth: Array) -> Tree:
        def cut(spec: WeightSpec, x: Array) -> Array:
            size = x.shape[self._cut(spec)] // self.pieces
            return lax.dynamic_slice_in_dim(x, nth * size, size, self._cut(spec) % x.ndim)

        return self._map(cut, whole)

    def with_piece(self, whole: Tree, piece: Tree, nth: Array) -> Tree:
        def put(spec: WeightSpec, x: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(
                x, part, nth * part.shape[self._cut(spec)], self._cut(spec) % x.ndim
            )

        return self._map(put, whole, piece)

    def _map(self, function: Callable[..., Array], tree: Tree, *others: Tree) -> Tree:
        if isinstance(tree, list):
            return [self._map(function, *each) for each in zip(tree, *others, strict=True)]

        def apply(spec: WeightSpec, x: Array | None, *more: Array) -> Array | None:
            return function(spec, x, *more) if x is not None and self._is_sharded(spec) else x

        return jax.tree.map(apply, self.specs, tree, *others)

    def _is_sharded(self, spec: WeightSpec) -> bool:
        return spec.is_matrix and data_axis(self.plan, spec) is not None

    def _cut(self, spec: WeightSpec) -> int:
        return -1 if data_axis(self.plan, spec) == -2 else -2
