"""Runs a schedule table on one device of the mesh. Every plan goes through here, one device included:
with a single stage, a tick is one microbatch of gradient accumulation.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from partitioning.collectives import gather_weight, scatter_gradient
from partitioning.plan import Plan
from partitioning.pullback import SplitPass
from partitioning.rules import STAGE
from partitioning.schedule import IDLE, Work, schedule_for
from partitioning.trainable import merge, select

Tree = Any
T = TypeVar("T")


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
    saved: list[Array]  # activations, [slot, layer of the chunk, ...]
    d_shared: Tree
    d_layers: Tree


class Stage:
    """One device's share of a step: its layers, the shared weights and its rows, [microbatch, row, ...]."""

    def __init__(
        self,
        plan: Plan,
        parts: Parts,
        layer_specs: Tree,
        trainable: Tree,
        shared: Tree,
        layers: Tree,
        rows: Tree,
    ) -> None:
        """`trainable` is the part of (shared, layers) that gradients are taken for; see `frozen.py`."""
        self.plan, self.parts, self.layer_specs, self.trainable = plan, parts, layer_specs, trainable
        self.shared, self.layers, self.rows = shared, layers, rows
        self.schedule = schedule_for(plan)
        self.index = lax.axis_index(STAGE) if plan.pipeline > 1 else 0
        self.chunk_size = len(jax.tree.leaves(layers)[0]) // plan.interleave
        self.blank = jnp.zeros_like(jax.eval_shape(parts.embed, shared, _at(rows, 0)))

    def loss(self) -> Array:
        """The forward half of the table alone."""

        def tick(carry: tuple[Array, Array], work: Work) -> tuple[tuple[Array, Array], None]:
            x, loss = carry
            rows = _at(self.rows, work.microbatch)

            def run_layer(i: Array, x: Array) -> Array:
                weights, context = self._layer_inputs(work, i)
                return self._layer(i)(weights, x, context)

            y = self._over_chunk(work, run_layer, self._embed_if_first(work, x))
            loss = self._when(
                self._is_last(work), lambda loss: loss + self.parts.loss(self.shared, y, rows), loss
            )
            return (self._send(y, +1), loss), None

        busy = (self.schedule.forward.microbatch != IDLE).any(axis=1)
        table = self._own_column(Work(*(column[busy] for column in self.schedule.forward)))
        return lax.scan(tick, (self.blank, jnp.zeros(())), table)[0][1]

    def loss_and_gradients(self) -> tuple[Array, Tree, Tree]:
        def tick(carry: Carry, works: tuple[Work, Work]) -> tuple[Carry, None]:
            forward, backward = works
            carry = self._forward(forward, carry)
            carry = self._take_loss_if_last(forward, carry)
            carry = self._backward(backward, carry)
            # Outside every condition: a send that only some stages reach gives wrong values and no error.
            return carry._replace(x=self._send(carry.x, +1), dy=self._send(carry.dy, -1)), None

        tables = self._own_column(self.schedule.forward), self._own_column(self.schedule.backward)
        zeros = self._zeros(self.trainable[0], self.shared), self._zero_gradients()
        start = Carry(self.blank, self.blank, jnp.zeros(()), self._empty_ring(_at(tables[0], 0)), *zeros)
        end, _ = lax.scan(tick, start, tables)
        return end.loss, end.d_shared, end.d_layers

    def _forward(self, work: Work, carry: Carry) -> Carry:
        def run_layer(i: Array, state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            x, ring = state
            weights, context = self._layer_inputs(work, i)
            layer_pass = SplitPass(self._layer(i))
            y, saved = layer_pass.forward(weights, x, context)
            return y, self._save(ring, work, i, layer_pass, saved)

        y, ring = self._over_chunk(work, run_layer, (self._embed_if_first(work, carry.x), carry.saved))
        return carry._replace(x=y, saved=ring)

    def _take_loss_if_last(self, work: Work, carry: Carry) -> Carry:
        """The last chunk goes back in the tick in which it went forward, so its `dy` is made here."""

        def take_loss(state: tuple[Array, Tree, Array]) -> tuple[Array, Tree, Array]:
            rows = _at(self.rows, work.microbatch)
            loss, pullback = self._by_shared(lambda shared, x: self.parts.loss(shared, x, rows), carry.x)
            d_shared, dy = pullback(jnp.ones_like(loss))
            return state[0] + loss, _add(state[1], d_shared), dy

        loss, d_shared, dy = self._when(
            self._is_last(work), take_loss, (carry.loss, carry.d_shared, carry.dy)
        )
        return carry._replace(loss=loss, d_shared=d_shared, dy=dy)

    def _backward(self, work: Work, carry: Carry) -> Carry:
        def run_layer(countdown: Array, state: tuple[Array, Tree, Tree]) -> tuple[Array, Tree, Tree]:
            dy, d_shared, d_layers = state
            i = self.chunk_size - 1 - countdown
            layer_pass, saved, dy = self._restore(carry.saved, work, i, dy)
            weights, context = self._layer_inputs(work, i)
            (more_shared, d_own), dx = layer_pass.backward(weights, saved, context, dy)
            if self.plan.gathers_layer_by_layer:
                d_own = jax.tree.map(partial(scatter_gradient, self.plan), self.trainable[1], d_own)
            d_layers, dx = self._add_gradient(d_layers, work, i, d_own, dx)
            return dx, _add(d_shared, more_shared), d_layers

        def into_embedding(d_shared: Tree) -> Tree:
            rows = _at(self.rows, work.microbatch)
            _, pullback = self._by_shared(lambda shared: self.parts.embed(shared, rows))
            return _add(d_shared, *pullback(dx))

        dx, d_shared, d_layers = self._over_chunk(work, run_layer, (carry.dy, carry.d_shared, carry.d_layers))
        d_shared = self._when(self._is_first(work), into_embedding, d_shared)
        return carry._replace(dy=dx, d_shared=d_shared, d_layers=d_layers)

    def _by_shared(self, function: Callable[..., Array], *more: Array) -> tuple[Array, Callable[..., Any]]:
        """`jax.vjp` of `function(shared, *more)`, by the shared weights that learn."""
        trainable = select(self.trainable[0], self.shared)
        return jax.vjp(lambda part, *more: function(merge(part, self.shared), *more), trainable, *more)

    def _layer(self, i: Any) -> Callable[[Tree, Array, Tree], Array]:
        def run(trainable: tuple[Tree, Tree], x: Array, context: tuple[Tree, Tree, Array]) -> Array:
            weights, rows, index = context
            shared, own = merge(trainable, weights)
            return self.parts.layer(shared, own, x, rows, index, self._is_top(i))

        return run

    def _layer_inputs(self, work: Work, i: Any) -> tuple[Tree, Tree]:
        """What learns in a chunk's i-th layer; and all its weights, its rows and its index in the model."""
        weights = self.shared, self._own_weights(work, i)
        index = jnp.asarray((work.chunk * self.plan.pipeline + self.index) * self.chunk_size + i)
        return select(self.trainable, weights), (weights, _at(self.rows, work.microbatch), index)

    def _zeros(self, trainable: Tree, weights: Tree) -> Tree:
        return jax.tree.map(lambda x: jnp.zeros(x.shape), select(trainable, weights))

    # How layers are kept and gone through: in stacks and a loop. `unrolled.py` has the other way.

    def _over_chunk(self, work: Work, run_layer: Callable[[Any, T], T], state: T) -> T:
        # An idle stage loops zero times. Under a `cond`, XLA would copy the activations and gradients.
        count = self.chunk_size if self.plan.pipeline == 1 else (work.microbatch != IDLE) * self.chunk_size
        return lax.fori_loop(0, count, run_layer, state)

    def _is_top(self, i: Any) -> bool | None:
        return None

    def _own_weights(self, work: Work, i: Any) -> Tree:
        own = _at(self.layers, work.chunk * self.chunk_size + i)
        if self.plan.gathers_layer_by_layer:
            return jax.tree.map(partial(gather_weight, self.plan), self.layer_specs, own)
        return own

    def _empty_ring(self, work: Work) -> list[Array]:
        weights, context = self._layer_inputs(work, 0)
        _, saved = jax.eval_shape(SplitPass(self._layer(0)).forward, weights, self.blank, context)
        # Flat: given more axes, XLA picks one layout to write and another to read, and copies it every tick.
        return [jnp.zeros((self.schedule.slots, self.chunk_size, x.size), x.dtype) for x in saved]

    def _save(self, ring: Any, work: Work, i: Any, layer_pass: SplitPass, saved: list[Array]) -> Any:
        self.layer_pass, self.saved_shapes = layer_pass, [x.shape for x in saved]
        return jax.tree.map(partial(_put, (work.slot, i)), ring, [x.ravel() for x in saved])

    def _restore(self, ring: Any, work: Work, i: Any, dy: Array) -> tuple[SplitPass, list[Array], Array]:
        return self.layer_pass, list(map(jnp.reshape, _at(_at(ring, work.slot), i), self.saved_shapes)), dy

    def _zero_gradients(self) -> Tree:
        return self._zeros(self.trainable[1], self.layers)

    def _add_gradient(self, d_layers: Tree, work: Work, i: Any, d_own: Tree, dx: Array) -> tuple[Tree, Array]:
        place = work.chunk * self.chunk_size + i
        return jax.tree.map(partial(_put, (place,)), d_layers, _add(_at(d_layers, place), d_own)), dx

    # Where this stage stands in the pipeline.

    def _embed_if_first(self, work: Work, x: Array) -> Array:
        rows = _at(self.rows, work.microbatch)
        return self._when(self._is_first(work), lambda _: self.parts.embed(self.shared, rows), x)

    def _when(self, condition: Any, change: Callable[[T], T], state: T) -> T:
        return (
            change(state)
            if self.plan.pipeline == 1
            else lax.cond(condition, change, lambda same: same, state)
        )

    def _is_first(self, work: Work) -> Any:
        return (self.index == 0) & (work.chunk == 0)

    def _is_last(self, work: Work) -> Any:
        return (self.index == self.plan.pipeline - 1) & (work.chunk == self.plan.interleave - 1)

    def _send(self, x: Array, direction: int) -> Array:
        stages = self.plan.pipeline
        return (
            x
            if stages == 1
            else lax.ppermute(x, STAGE, [(s, (s + direction) % stages) for s in range(stages)])
        )

    def _own_column(self, work: Work) -> Work:
        return jax.tree.map(lambda column: jnp.asarray(column)[:, self.index], work)


def _at(tree: T, index: Any) -> T:
    return jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False), tree
    )


def _put(indices: tuple[Any, ...], buffer: Array, x: Array) -> Array:
    start = (*indices, *[0] * x.ndim)
    return lax.dynamic_update_slice(buffer, x[(None,) * len(indices)], start, allow_negative_indices=False)


def _add(sums: T, terms: T) -> T:
    return jax.tree.map(jnp.add, sums, terms)
