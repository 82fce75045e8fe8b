"""A function's forward and backward passes, split so that they can run at different ticks.

What `jax.vjp` saves includes the weights, and a pipeline holds dozens of forward passes at a time. So the
residuals here hold only activations, and the backward pass is handed the weights and context again.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array

STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Residuals:
    activations: list[Array]  # in any shape of the right size
    shapes: tuple[tuple[int, ...], ...] = field(metadata=STATIC)
    pullback: Any = field(metadata=STATIC)  # the structure of `jax.vjp`'s
    sources: tuple[int, ...] = field(metadata=STATIC)  # of its leaves, among weights, context and activations

    def backward(self, weights: Any, context: Any, dy: Array) -> tuple[Any, Array]:
        """The gradients by the weights and by `x`."""
        activations = [x.reshape(shape) for x, shape in zip(self.activations, self.shapes, strict=True)]
        values = jax.tree.leaves((weights, context)) + activations
        return jax.tree.unflatten(self.pullback, [values[source] for source in self.sources])(dy)


def forward(
    function: Callable[[Any, Array, Any], Array], weights: Any, x: Array, context: Any
) -> tuple[Array, Residuals]:
    y, pullback = jax.vjp(lambda weights, x: function(weights, x, context), weights, x)
    leaves, structure = jax.tree.flatten(pullback)
    given = jax.tree.leaves((weights, context))
    given_ids = set(map(id, given))
    activations = list({id(leaf): leaf for leaf in leaves if id(leaf) not in given_ids}.values())
    index_of = {id(value): index for index, value in enumerate(given + activations)}
    shapes, sources = tuple(x.shape for x in activations), tuple(index_of[id(leaf)] for leaf in leaves)
    return y, Residuals(activations, shapes, structure, sources)
