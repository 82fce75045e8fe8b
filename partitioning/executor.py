"""Runs a schedule table on one device of the mesh. Every plan goes through here, one device included:
with a single stage, a tick is one microbatch of gradient accumulation.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from partitioning import pullback
from partitioning.layer_loops import ScannedLayers, T, UnrolledLayers, add, at, float32_zeros
from partitioning.plan import Plan
from partitioning.rules import STAGE
from partitioning.schedule import IDLE, Work, schedule_for
from partitioning.trainable import Tree, merge, select


class Parts(NamedTuple):
    """A model, as the executor sees it. `rows` is one microbatch."""

    embed: Callable[[Tree, Tree], Array]  # (shared, rows) -> x
    # (shared, own, x, rows, layer index, whether it is the top layer or None to tell by the index) -> x
    layer: Callable[[Tree, Tree, Array, Tree, Array, bool | None], Array]
    loss: Callable[[Tree, Array, Tree], Array]  # (shared, x, rows) -> this microbatch's term of the loss


class Carry(NamedTuple):
    x: Array  # from the stage before
    dy: Array  # from the stage after
    loss: Array
    saved: Any  # the activations that wait for their backward pass
    d_shared: Tree
    d_layers: Tree


class Stage:
    """One device's share of a step: its layers, the shared weights and its rows, [microbatch, row, ...]."""

    def __init__(
        self,
        plan: Plan,
        parts: Parts,
        layers: ScannedLayers | UnrolledLayers,
        shared: Tree,
        trainable: Tree,
        rows: Tree,
    ) -> None:
        """`trainable` masks the shared weights; see `trainable.py`."""
        self.plan, self.parts, self.layers = plan, parts, layers
        self.shared, self.trainable, self.rows = shared, trainable, rows
        self.schedule = schedule_for(plan)
        self.index = lax.axis_index(STAGE) if plan.pipeline > 1 else 0
        self.zeros = jnp.zeros_like(jax.eval_shape(parts.embed, shared, at(rows, 0)))

    def loss(self) -> Array:
        """The forward half of the table alone."""

        def tick(carry: tuple[Array, Array], work: Work) -> tuple[tuple[Array, Array], None]:
            x, loss = carry
            rows = at(self.rows, work.microbatch)

            def run_layer(i: Any, x: Array) -> Array:
                weights, context = self._layer_inputs(work, i)
                return self._layer(i, weights, x, context)

            y = self.layers.for_each(work, run_layer, self._embed_if_first(work, x))
            loss = self._when(self._is_last(work), lambda x: x + self.parts.loss(self.shared, y, rows), loss)
            return (self._send(y, +1), loss), None

        busy = (self.schedule.forward.microbatch != IDLE).any(axis=1)
        table = self._own_column(Work(*(column[busy] for column in self.schedule.forward)))
        return lax.scan(tick, (self.zeros, jnp.zeros(())), table)[0][1]

    def loss_and_gradients(self) -> tuple[Array, Tree, Tree]:
        def tick(carry: Carry, works: tuple[Work, Work]) -> tuple[Carry, None]:
            forward, backward = works
            carry = self._forward(forward, carry)
            carry = self._take_loss_if_last(forward, carry)
            carry = self._backward(backward, carry)
            # Outside every condition: a send that only some stages reach gives wrong values and no error.
            return carry._replace(x=self._send(carry.x, +1), dy=self._send(carry.dy, -1)), None

        tables = self._own_column(self.schedule.forward), self._own_column(self.schedule.backward)
        of_one_layer = partial(
            jax.eval_shape, lambda: self._layer_forward(at(tables[0], 0), 0, self.zeros)[1]
        )
        saved = self.layers.empty_activations(self.schedule.slots, of_one_layer)
        d_shared = float32_zeros(select(self.trainable, self.shared))
        start = Carry(self.zeros, self.zeros, jnp.zeros(()), saved, d_shared, self.layers.zero_gradients())
        end, _ = lax.scan(tick, start, tables)
        return end.loss, end.d_shared, self.layers.stacked_gradients(end.d_layers)

    def _forward(self, work: Work, carry: Carry) -> Carry:
        def run_layer(i: Any, state: tuple[Array, Any]) -> tuple[Array, Any]:
            x, saved = state
            y, residuals = self._layer_forward(work, i, x)
            return y, self.layers.save(saved, work, i, residuals)

        y, saved = self.layers.for_each(work, run_layer, (self._embed_if_first(work, carry.x), carry.saved))
        return carry._replace(x=y, saved=saved)

    def _take_loss_if_last(self, work: Work, carry: Carry) -> Carry:
        """The last chunk goes back in the tick in which it went forward, so its `dy` is made here."""

        def take_loss(state: tuple[Array, Tree, Array]) -> tuple[Array, Tree, Array]:
            rows = at(self.rows, work.microbatch)
            loss, backward = self._vjp(lambda shared, x: self.parts.loss(shared, x, rows), carry.x)
            d_shared, dy = backward(jnp.ones_like(loss))
            return state[0] + loss, add(state[1], d_shared), dy

        loss, d_shared, dy = self._when(
            self._is_last(work), take_loss, (carry.loss, carry.d_shared, carry.dy)
        )
        return carry._replace(loss=loss, d_shared=d_shared, dy=dy)

    def _backward(self, work: Work, carry: Carry) -> Carry:
        def run_layer(countdown: Any, state: tuple[Array, Tree, Tree]) -> tuple[Array, Tree, Tree]:
            dy, d_shared, d_layers = state
            i = self.layers.chunk_size - 1 - countdown
            residuals, dy = self.layers.restore(carry.saved, work, i, dy)
            (more_shared, d_own), dx = residuals.backward(*self._layer_inputs(work, i), dy)
            d_layers, dx = self.layers.add_gradient(d_layers, work, i, d_own, dx)
            return dx, add(d_shared, more_shared), d_layers

        def into_embedding(d_shared: Tree) -> Tree:
            _, backward = self._vjp(lambda shared: self.parts.embed(shared, at(self.rows, work.microbatch)))
            return add(d_shared, *backward(dx))

        dx, d_shared, d_layers = self.layers.for_each(
            work, run_layer, (carry.dy, carry.d_shared, carry.d_layers)
        )
        d_shared = self._when(self._is_first(work), into_embedding, d_shared)
        return carry._replace(dy=dx, d_shared=d_shared, d_layers=d_layers)

    def _vjp(self, function: Callable[..., Array], *more: Array) -> tuple[Array, Callable[..., Any]]:
        """Of `function(shared, *more)`, by the trainable shared weights and `more`."""
        trainable = select(self.trainable, self.shared)
        return jax.vjp(lambda part, *more: function(merge(part, self.shared), *more), trainable, *more)

    # The i-th layer of a chunk.

    def _layer_inputs(self, work: Work, i: Any) -> tuple[Tree, Tree]:
        """Its trainable weights, and a context: all its weights, its rows and its index in the model."""
        weights = self.shared, self.layers.weights(work, i)
        index = jnp.asarray((work.chunk * self.plan.pipeline + self.index) * self.layers.chunk_size + i)
        trainable = select((self.trainable, self.layers.trainable), weights)
        return trainable, (weights, at(self.rows, work.microbatch), index)

    def _layer(self, i: Any, trainable: Tree, x: Array, context: Tree) -> Array:
        weights, rows, index = context
        shared, own = merge(trainable, weights)
        return self.parts.layer(shared, own, x, rows, index, self.layers.is_top(i))

    def _layer_forward(self, work: Work, i: Any, x: Array) -> tuple[Array, pullback.Residuals]:
        weights, context = self._layer_inputs(work, i)
        return pullback.forward(partial(self._layer, i), weights, x, context)

    # Where this stage stands in the pipeline.

    def _embed_if_first(self, work: Work, x: Array) -> Array:
        rows = at(self.rows, work.microbatch)
        return self._when(self._is_first(work), lambda _: self.parts.embed(self.shared, rows), x)

    def _when(self, condition: Any, change: Callable[[T], T], state: T) -> T:
        if self.plan.pipeline == 1:
            return change(state)
        return lax.cond(condition, change, lambda same: same, state)

    def _is_first(self, work: Work) -> Any:
        return (self.index == 0) & (work.chunk == 0)

    def _is_last(self, work: Work) -> Any:
        return (self.index == self.plan.pipeline - 1) & (work.chunk == self.plan.interleave - 1)

    def _send(self, x: Array, direction: int) -> Array:
        if (stages := self.plan.pipeline) == 1:
            return x
        return lax.ppermute(x, STAGE, [(s, (s + direction) % stages) for s in range(stages)])

    def _own_column(self, work: Work) -> Work:
        return jax.tree.map(lambda column: jnp.asarray(column)[:, self.index], work)
