"""Two ways for a stage to go through its layers, and to keep their activations and gradient sums.

In both, `i` counts the layers of the chunk that `work` names.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from partitioning.collectives import gather_weight, scatter_gradient
from partitioning.plan import Plan
from partitioning.pullback import Residuals
from partitioning.schedule import IDLE, Work
from partitioning.trainable import Tree, select

T = TypeVar("T")


class ScannedLayers:
    """Everything is stacked, and one compiled layer loops over it. This serves every plan."""

    def __init__(self, plan: Plan, specs: Tree, trainable: Tree, stacks: Tree) -> None:
        self.plan, self.specs, self.trainable, self.stacks = plan, specs, trainable, stacks
        self.chunk_size = len(jax.tree.leaves(stacks)[0]) // plan.interleave

    def for_each(self, work: Work, run_layer: Callable[[Any, T], T], state: T) -> T:
        # An idle stage loops zero times. Under a `cond`, XLA would copy the activations and gradients.
        count = self.chunk_size if self.plan.pipeline == 1 else (work.microbatch != IDLE) * self.chunk_size
        return lax.fori_loop(0, count, run_layer, state)

    def is_top(self, i: Any) -> bool | None:
        return None  # not known while tracing

    def weights(self, work: Work, i: Any) -> Tree:
        own = at(self.stacks, work.chunk * self.chunk_size + i)
        if self.plan.gathers_layer_by_layer:  # as FSDP (ZeRO-3) does
            return jax.tree.map(partial(gather_weight, self.plan), self.specs, own)
        return own

    def empty_activations(self, slots: int, of_one_layer: Callable[[], Residuals]) -> Any:
        # Flat: given more axes, XLA picks one layout to write and another to read, and copies it every tick.
        return jax.tree.map(lambda x: jnp.zeros((slots, self.chunk_size, x.size), x.dtype), of_one_layer())

    def save(self, saved: Any, work: Work, i: Any, residuals: Residuals) -> Any:
        flat = [x.ravel() for x in residuals.activations]
        return replace(
            saved, activations=jax.tree.map(partial(_put, (work.slot, i)), saved.activations, flat)
        )

    def restore(self, saved: Any, work: Work, i: Any, dy: Array) -> tuple[Residuals, Array]:
        return at(at(saved, work.slot), i), dy

    def zero_gradients(self) -> Tree:
        return float32_zeros(select(self.trainable, self.stacks))

    def add_gradient(self, sums: Tree, work: Work, i: Any, d_own: Tree, dx: Array) -> tuple[Tree, Array]:
        if self.plan.gathers_layer_by_layer:
            d_own = jax.tree.map(partial(scatter_gradient, self.plan), self.trainable, d_own)
        place = work.chunk * self.chunk_size + i
        return jax.tree.map(partial(_put, (place,)), sums, add(at(sums, place), d_own)), dx

    def stacked_gradients(self, sums: Tree) -> Tree:
        return sums


class UnrolledLayers:
    """For a stage that holds the whole model: everything is in lists, and `i` is a Python integer.

    In a loop, a GPU copies every saved activation into a stack and out again, and adds each weight gradient
    to its sum in a pass of its own. Unrolled, every array stays where it was made, and the matmul that makes
    a gradient also adds it. The price is a longer compile.
    """

    def __init__(self, trainable: Tree, stacks: Tree) -> None:
        self.trainable, self.chunk_size = trainable, len(jax.tree.leaves(stacks)[0])
        self.layers = [jax.tree.map(lambda x, i=i: x[i], stacks) for i in range(self.chunk_size)]

    def for_each(self, work: Work, run_layer: Callable[[Any, T], T], state: T) -> T:
        for i in range(self.chunk_size):
            state = run_layer(i, state)
        return state

    def is_top(self, i: Any) -> bool | None:
        return i == self.chunk_size - 1

    def weights(self, work: Work, i: Any) -> Tree:
        # XLA drops this cast, since the layer casts back. It is here so that the gradient comes in float32.
        return jax.tree.map(lambda weight: weight.astype(jnp.float32), self.layers[i])

    def empty_activations(self, slots: int, of_one_layer: Callable[[], Residuals]) -> Any:
        return []  # a microbatch goes back in the tick in which it went forward

    def save(self, saved: Any, work: Work, i: Any, residuals: Residuals) -> Any:
        return [*saved, residuals]

    def restore(self, saved: Any, work: Work, i: Any, dy: Array) -> tuple[Residuals, Array]:
        # Without the barrier, XLA sees that remat repeats the forward pass, and stores everything instead.
        return lax.optimization_barrier((saved.pop(), dy))

    def zero_gradients(self) -> Tree:
        return [float32_zeros(select(self.trainable, own)) for own in self.layers]

    def add_gradient(self, sums: Tree, work: Work, i: Any, d_own: Tree, dx: Array) -> tuple[Tree, Array]:
        # The barrier makes XLA add before the layer below runs, and not hold every term until the end.
        total, dx = lax.optimization_barrier((add(sums[i], d_own), dx))
        return [*sums[:i], total, *sums[i + 1 :]], dx

    def stacked_gradients(self, sums: Tree) -> Tree:
        return jax.tree.map(lambda *each: jnp.stack(each), *sums)


def at(tree: T, index: Any) -> T:
    return jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False), tree
    )


def add(sums: T, terms: T) -> T:
    return jax.tree.map(jnp.add, sums, terms)


def float32_zeros(tree: T) -> T:
    return jax.tree.map(lambda x: jnp.zeros(x.shape), tree)


def _put(indices: tuple[Any, ...], buffer: Array, x: Array) -> Array:
    start = (*indices, *[0] * x.ndim)
    return lax.dynamic_update_slice(buffer, x[(None,) * len(indices)], start, allow_negative_indices=False)
