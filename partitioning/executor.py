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

from partitioning.layer_loops import Gradients, Job, ScannedLayers, T, UnrolledLayers, add, at, float32_zeros
from partitioning.overlap import overlapped
from partitioning.rules import STAGE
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


class Stage:
    """One device's share of a step: its layers' stacked weights, and its rows, [microbatch, row, ...]."""

    def __init__(
        self, parts: Parts, layers: ScannedLayers | UnrolledLayers, stacks: Tree, rows: Tree
    ) -> None:
        self.parts, self.layers, self.rows = parts, layers, rows
        self.plan, self.matrices = layers.plan, layers.matrices
        self.schedule, self.chunks = schedule_for(self.plan), layers.split(stacks)
        self.zeros = jnp.zeros_like(jax.eval_shape(parts.embed, self.layers.shared, at(rows, 0)))
        # Under a pipeline, sharded matrices are gathered once a step. Without one, the layers see to it.
        self.gathers_once = self.plan.is_sharded and not self.plan.gathers_layer_by_layer

    def loss(self) -> Array:
        """The forward half of the table alone."""
        assert isinstance(self.layers, ScannedLayers)
        layers, chunks = self.layers, self.matrices.gather(self.chunks) if self.gathers_once else self.chunks
        table = Work(
            *(column[(self.schedule.forward.chunk != IDLE).any(axis=1)] for column in self.schedule.forward)
        )

        def run(job: Job, state: tuple[Array, Array]) -> tuple[Array, Array]:
            y = layers.apply(job, self._embed_if_first(job, state[0]))
            return y, self._if_last(
                job, lambda loss: loss + self.parts.loss(self.layers.shared, y, job.rows), state[1]
            )

        def tick(state: tuple[Array, Array], work: Work) -> tuple[tuple[Array, Array], None]:
            y, loss = self._dispatch(run, chunks, table, work, state)
            return (self._send(y, +1), loss), None

        return lax.scan(tick, (self.zeros, jnp.zeros(())), self._own_column(table))[0][1]

    def loss_and_gradients(self) -> tuple[Array, Tree, Tree]:
        """The gradients of sharded matrices come back reduce-scattered."""
        matrices, chunks = self.matrices, list(self.chunks)
        if self.gathers_once:
            chunks[0] = matrices.gather(chunks[0])
        summed = chunks[0]
        if (
            self.plan.gathers_layer_by_layer
        ):  # each microbatch's gradients are scattered before they are added
            summed = jax.eval_shape(lambda shards: matrices.scatter(matrices.gather(shards)), summed)
        first = Job(0, chunks[0], at(self.rows, 0), jnp.int32(0))
        carry = Carry(
            x=self.zeros,
            dy=self.zeros,
            loss=jnp.zeros(()),
            saved=self.layers.empty_activations(self.schedule.slots, first, self.zeros),
            d_shared=float32_zeros(select(self.layers.trainable[0], self.layers.shared)),
            d_chunks=[self.layers.zero_gradients(summed) for _ in chunks],
        )
        for phase in phases_of(self.schedule, matrices.pieces if self.gathers_once else 0):
            if phase.gathers is not None:
                carry, chunks[phase.gathers] = self._run(
                    phase, chunks, carry, matrices.gather, chunks[phase.gathers]
                )
            elif phase.scatters is not None:
                carry, shards = self._run(
                    phase, chunks, carry, matrices.scatter, carry.d_chunks[phase.scatters]
                )
                carry.d_chunks[phase.scatters] = shards
            else:
                carry, _ = self._run(phase, chunks, carry, lambda nothing: nothing, [])
        if self.gathers_once:
            carry.d_chunks[0] = matrices.scatter(carry.d_chunks[0])
        return carry.loss, carry.d_shared, self.layers.join(carry.d_chunks)

    def _run(
        self, phase: Phase, chunks: list[Tree], carry: Carry, move: Callable[[Tree], Tree], source: Tree
    ) -> tuple[Carry, Tree]:
        """The phase's ticks, and `move(source)`, of which each tick does a piece."""
        forward, backward = (Work(*(x[phase.ticks] for x in work)) for work in self.schedule[:2])
        goes_forward, goes_back = ((work.chunk != IDLE).any() for work in (forward, backward))

        def tick(state: tuple[Carry, Tree], row: tuple[Array, Work, Work]) -> tuple[tuple[Carry, Tree], None]:
            (carry, moved), (nth, there, back) = state, row
            run_forward = partial(self._dispatch, self._forward, chunks, forward, there)
            run_backward = partial(self._dispatch, self._backward, chunks, backward, back)
            if self.plan.pipeline == 1:
                done = run_backward(run_forward(carry))
                return (done if carry.saved else done._replace(saved=None), moved), None

            def send_beside(
                run: Any, x: Array, direction: int, sends: bool, moves: bool, carry: Carry
            ) -> Any:
                def communicate(sent: tuple[Array, Tree]) -> tuple[Array, Tree]:
                    return self._send(sent[0], direction) if sends else sent[0], move(sent[1])

                return overlapped(
                    communicate, (x, self.matrices.piece(source, nth) if moves else []), run, carry
                )

            # Each pass runs beside the send of the other's result, and beside a piece if there is one.
            (dy, gathered), carry = send_beside(
                run_forward, carry.dy, -1, goes_back, phase.gathers is not None, carry
            )
            (x, scattered), carry = send_beside(
                run_backward, carry.x, +1, goes_forward, phase.scatters is not None, carry._replace(dy=dy)
            )
            return (carry._replace(x=x), self.matrices.with_piece(moved, gathered or scattered, nth)), None

        table = jnp.arange(len(forward.chunk)), self._own_column(forward), self._own_column(backward)
        return lax.scan(tick, (carry, self.matrices.empty(move, source)), table)[0]

    def _dispatch(
        self, run: Callable[[Job, T], T], chunks: list[Tree], table: Work, work: Work, state: T
    ) -> T:
        """A branch for each chunk that `table` names, so that each has its weights at a fixed place."""

        def branch(chunk: int, state: T) -> T:
            return (
                state
                if chunk == IDLE
                else run(Job(chunk, chunks[chunk], at(self.rows, work.microbatch), work.slot), state)
            )

        named = np.unique(table.chunk)
        return lax.switch(
            sum(work.chunk > chunk for chunk in named),
            [partial(branch, int(chunk)) for chunk in named],
            state,
        )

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
        return carry._replace(
            dy=d.x, loss=loss, d_shared=self._if_first(job, into_embedding, d.shared), d_chunks=d_chunks
        )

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
        return (
            self._on_stage(self.plan.pipeline - 1, change, state)
            if job.chunk == self.plan.interleave - 1
            else state
        )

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
