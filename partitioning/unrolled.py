"""A stage that holds the whole model, with its layers written out one after another.

In a loop, a GPU copies every saved activation into a stack and out again, and adds each weight gradient to
its sum in a pass of its own. Written out, every array stays where it was made, and the matmul that makes a
gradient also adds it. The price is a longer compile.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from partitioning.executor import Stage, T, Tree
from partitioning.pullback import SplitPass
from partitioning.schedule import Work


class UnrolledStage(Stage):
    """Places are Python integers, and what `Stage` keeps in stacks is kept in lists."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.layers = [jax.tree.map(lambda x, i=i: x[i], self.layers) for i in range(self.chunk_size)]
        # Traced twice, for the top layer and for all others, and not once for each layer.
        self.parts = self.parts._replace(layer=jax.jit(self.parts.layer, static_argnums=5))

    def loss_and_gradients(self) -> tuple[Array, Tree, Tree]:
        loss, d_shared, d_layers = super().loss_and_gradients()
        return loss, d_shared, jax.tree.map(lambda *each: jnp.stack(each), *d_layers)

    def _empty_ring(self, work: Work) -> list[Array]:
        """A microbatch goes back in the tick in which it went forward, so nothing waits between ticks."""
        return []

    def _save(self, ring: Any, work: Work, i: Any, layer_pass: SplitPass, saved: list[Array]) -> Any:
        return [*ring, (layer_pass, saved)]

    def _restore(self, ring: Any, work: Work, i: Any, dy: Array) -> tuple[SplitPass, list[Array], Array]:
        layer_pass, saved = ring.pop()
        # Otherwise XLA would see that recomputing repeats the forward pass, and store it all after all.
        return layer_pass, *lax.optimization_barrier((saved, dy))

    def _own_weights(self, work: Work, i: Any) -> Tree:
        # Only in name: XLA drops a widening that is narrowed again, but the gradient comes in float32.
        return jax.tree.map(lambda weight: weight.astype(jnp.float32), self.layers[i])

    def _add_gradient(self, d_layers: Tree, work: Work, i: Any, d_own: Tree, dx: Array) -> tuple[Tree, Array]:
        # Before the layer below. Left to itself, XLA puts these sums off and holds on to their terms.
        total, dx = lax.optimization_barrier((jax.tree.map(jnp.add, d_layers[i], d_own), dx))
        return [*d_layers[:i], total, *d_layers[i + 1 :]], dx

    def _zero_gradients(self) -> Tree:
        return [self._zeros(self.trainable[1], own) for own in self.layers]

    def _is_top(self, i: Any) -> bool:
        return i == self.chunk_size - 1

    def _over_chunk(self, work: Work, run_layer: Callable[[Any, T], T], state: T) -> T:
        for i in range(self.chunk_size):
            state = run_layer(i, state)
        return state
