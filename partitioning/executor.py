"""Runs a schedule table on one device of the mesh. Every plan goes through here, one device included:
with a single stage, a tick is one microbatch of gradient accumulation.

All stages run one program, in which a branch picks each tick's chunk. Collectives among stages stand outside
every branch: a send that only some stages reach gives wrong values and no error.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from partitioning.layers import Gradients, Job, Layers, T, add, at, float32_zeros
from partitioning.overlap import overlapped
from partitioning.rules import STAGE
from partitioning.scanned import ScannedLayers
from partitioning.schedule import IDLE, Phase, Work, phases_of, schedule_for
from partitioning.trainable import Tree, merge, select


class Parts(NamedTuple):
    """A model, as the executor sees it. `rows` is one microbatch."""

    embed: Callable[[Tree, Tree], Array]  # (shared, rows) -> x
    layer: Callable[..., Array]  # see `Layers`
    loss: Callable[[Tree, Array, Tree], Array]  # (shared, x, rows) -> this microbatch's term of the loss


class Carry(NamedTuple):
    x: Array  # from the stage before
    dy: Array  # for the stage before, to be sent as the next tick begins
    loss: Array
    saved: Any  # the activations that wait for their backward pass
    d_shared: Tree
    d_chunks: list[Tree]


class Transfer(NamedTuple):
    """Matrices that are gathered or reduce-scattered during a phase, a piece in each tick."""

    move: Callable[[Tree], Tree]
    source: Tree


class Stage:
    """One device's share of a step: its layers' stacked weights, and its rows, [microbatch, row, ...]."""

    def __init__(self, parts: Parts, layers: Layers, stacks: Tree, rows: Tree) -> None:
        self.parts, self.layers, self.rows = parts, layers, rows
        self.plan, self.matrices = layers.plan, layers.matrices
        self.schedule, self.chunks = schedule_for(self.plan), layers.split(stacks)
        self.zeros = jnp.zeros_like(jax.eval_shape(parts.embed, layers.shared, at(rows, 0)))
        # Under a pipeline, sharded matrices are gathered once a step. Without one, `layers` sees to it.
        self.gathers_once = self.plan.is_sharded and not self.plan.gathers_layer_by_layer

    def loss(self) -> Array:
        """The forward half of the table alone."""
        layers = self.layers
        assert isinstance(layers, ScannedLayers)  # unrolling would only lengthen validation's compile
        if self.gathers_once:
            self.chunks = self.matrices.gather(self.chunks)
        table = self.schedule.forward.during((self.schedule.forward.chunk != IDLE).any(axis=1))

        def run(job: Job, state: tuple[Array, Array]) -> tuple[Array, Array]:
            y = layers.apply(job, self._embed_if_first(job, state[0]))
            loss_of = partial(self.parts.loss, self.layers.shared, y, job.rows)
            return y, self._if_last(job, lambda loss: loss + loss_of(), state[1])

        def tick(state: tuple[Array, Array], work: Work) -> tuple[tuple[Array, Array], None]:
            y, loss = self._dispatch(run, table, work, state)
            return (self._send(y, +1), loss), None

        return lax.scan(tick, (self.zeros, jnp.zeros(())), self._own_column(table))[0][1]

    def loss_and_gradients(self) -> tuple[Array, Tree, Tree]:
        """The gradients of sharded matrices come back reduce-scattered."""
        gather, scatter = self.matrices.gather, self.matrices.scatter
        if self.gathers_once:
            self.chunks[0] = gather(self.chunks[0])
        carry = self._empty_carry()
        for phase in phases_of(self.schedule, self.matrices.pieces if self.gathers_once else 0):
            if (n := phase.gathers) is not None:
                carry, self.chunks[n] = self._run(phase, carry, Transfer(gather, self.chunks[n]))
            elif (n := phase.scatters) is not None:
                carry, shards = self._run(phase, carry, Transfer(scatter, carry.d_chunks[n]))
                carry.d_chunks[n] = shards
            else:
                carry, _ = self._run(phase, carry, Transfer(list, []))
        if self.gathers_once:
            carry.d_chunks[0] = scatter(carry.d_chunks[0])
        return carry.loss, carry.d_shared, self.layers.join(carry.d_chunks)

    def _empty_carry(self) -> Carry:
        layers, summed = self.layers, self.chunks[0]
        first = Job(0, self.chunks[0], at(self.rows, 0), jnp.int32(0))
        if self.plan.gathers_layer_by_layer:  # gradients are scattered before they are added up
            summed = jax.eval_shape(lambda x: self.matrices.scatter(self.matrices.gather(x)), summed)
        return Carry(
            x=self.zeros,
            dy=self.zeros,
            loss=jnp.zeros(()),
            saved=layers.empty_activations(self.schedule.slots, first, self.zeros),
            d_shared=float32_zeros(select(layers.trainable[0], layers.shared)),
            d_chunks=[layers.zero_gradients(summed) for _ in self.chunks],
        )

    def _run(self, phase: Phase, carry: Carry, transfer: Transfer) -> tuple[Carry, Tree]:
        """The carry after the phase's ticks, and what was transferred meanwhile."""
        forward, backward = (table.during(phase.ticks) for table in self.schedule[:2])

        def exchange(table: Work, direction: int, sent: tuple[Array, Tree]) -> tuple[Array, Tree]:
            x, piece = sent
            return self._send(x, direction) if (table.chunk != IDLE).any() else x, transfer.move(piece)

        def tick(state: tuple[Carry, Tree], row: tuple[Array, Work, Work]) -> tuple[Any, None]:
            (carry, moved), (nth, there, back) = state, row
            go_forward = partial(self._dispatch, self._forward, forward, there)
            go_back = partial(self._dispatch, self._backward, backward, back)
            if self.plan.pipeline == 1:
                return (go_back(go_forward(carry)), moved), None
            # Each pass runs beside the send of the other's result, and beside a piece of the transfer.
            piece = self.matrices.piece(transfer.source, nth)
            early: Tree = piece if phase.gathers else []
            late: Tree = piece if phase.scatters else []
            (dy, early), carry = overlapped(
                partial(exchange, backward, -1), (carry.dy, early), go_forward, carry
            )
            carry = carry._replace(dy=dy)
            (x, late), carry = overlapped(partial(exchange, forward, +1), (carry.x, late), go_back, carry)
            return (carry._replace(x=x), self.matrices.with_piece(moved, early or late, nth)), None

        rows = jnp.arange(len(phase.ticks)), self._own_column(forward), self._own_column(backward)
        return lax.scan(tick, (carry, self.matrices.empty(*transfer)), rows)[0]

    def _dispatch(self, run: Callable[[Job, T], T], table: Work, work: Work, state: T) -> T:
        """A branch for each chunk that `table` names, so that each has its weights at a fixed place."""

        def branch(chunk: int, state: T) -> T:
            if chunk == IDLE:
                return state
            return run(Job(chunk, self.chunks[chunk], at(self.rows, work.microbatch), work.slot), state)

        named = np.unique(table.chunk).tolist()
        index = sum(work.chunk > chunk for chunk in named)
        return lax.switch(index, [partial(branch, chunk) for chunk in named], state)

    def _forward(self, job: Job, carry: Carry) -> Carry:
        y, saved = self.layers.forward(job, self._embed_if_first(job, carry.x), carry.saved)
        return carry._replace(x=y, saved=saved)

    def _backward(self, job: Job, carry: Carry) -> Carry:
        def take_loss(state: tuple[Array, Tree, Array]) -> tuple[Array, Tree, Array]:
            """The last chunk goes back in the tick in which it went forward, so its `dy` is made here."""
            loss, backward = self._vjp(lambda shared, x: self.parts.loss(shared, x, job.rows), carry.x)
            d_shared, dy = backward(jnp.ones_like(loss))
            return state[0] + loss, add(state[1], d_shared), dy

        def into_embedding(d_shared: Tree) -> Tree:
            return add(d_shared, *self._vjp(lambda shared: self.parts.embed(shared, job.rows))[1](d.x))

        loss, d_shared, dy = self._if_last(job, take_loss, (carry.loss, carry.d_shared, carry.dy))
        d = self.layers.backward(job, carry.saved, Gradients(dy, d_shared, carry.d_chunks[job.chunk]))
        d_chunks = [d.chunk if n == job.chunk else sums for n, sums in enumerate(carry.d_chunks)]
        d_shared = self._if_first(job, into_embedding, d.shared)
        return Carry(carry.x, d.x, loss, self.layers.kept(carry.saved), d_shared, d_chunks)

    def _vjp(self, function: Callable[..., Array], *more: Array) -> tuple[Array, Callable[..., Any]]:
        """Of `function(shared, *more)`, by the trainable shared weights and `more`."""
        trainable = select(self.layers.trainable[0], self.layers.shared)
        return jax.vjp(lambda part, *more: function(merge(part, self.layers.shared), *more), trainable, *more)

    # Where this stage stands in the pipeline.

    def _embed_if_first(self, job: Job, x: Array) -> Array:
        return self._if_first(job, lambda _: self.parts.embed(self.layers.shared, job.rows), x)

    def _if_first(self, job: Job, change: Callable[[T], T], state: T) -> T:
        return self._on_stage(0, change, state) if job.chunk == 0 else state

    def _if_last(self, job: Job, change: Callable[[T], T], state: T) -> T:
        is_last_chunk = job.chunk == self.plan.interleave - 1
        return self._on_stage(self.plan.pipeline - 1, change, state) if is_last_chunk else state

    def _on_stage(self, stage: int, change: Callable[[T], T], state: T) -> T:
        if self.plan.pipeline == 1:
            return change(state)
        return lax.cond(self.layers.stage == stage, change, lambda same: same, state)

    def _send(self, x: Array, direction: int) -> Array:
        if (stages := self.plan.pipeline) == 1:
            return x
        return lax.ppermute(x, STAGE, [(s, (s + direction) % stages) for s in range(stages)])

    def _own_column(self, work: Work) -> Work:
        return jax.tree.map(lambda column: jnp.asarray(column)[:, self.layers.stage], work)
