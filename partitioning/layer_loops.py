"""Two ways to run one microbatch through a chunk of layers, forward and back: in a loop, or unrolled."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from partitioning import activations, pullback
from partitioning.activations import put, take
from partitioning.lanes import Lane, pausing, take_turns
from partitioning.overlap import ShardedMatrices, overlapped
from partitioning.plan import Plan
from partitioning.trainable import Tree, merge, select

T = TypeVar("T")


class Job(NamedTuple):
    """One microbatch and one of the stage's chunks."""

    chunk: int
    weights: Tree  # of the chunk; under FSDP, its shards
    rows: Tree
    slot: Any  # where its activations wait


class Gradients(NamedTuple):
    x: Any
    shared: Tree  # sums so far, in float32
    chunk: Tree


@dataclass(frozen=True)
class Layers:
    """What both ways share: the passes through the i-th layer of a chunk."""

    plan: Plan
    # (shared, own, x, rows, layer index, whether it is the top layer or None to tell by the index) -> x
    layer: Callable[[Tree, Tree, Array, Tree, Array, bool | None], Array]
    narrow_shared: Tree
    trainable: tuple[Tree, Tree]  # masks of the shared weights and of a layer's
    matrices: ShardedMatrices
    chunk_size: int
    stage: Array | int

    @property
    def shared(self) -> Tree:
        return at_least(jnp.float32, self.narrow_shared)

    def _inputs(self, job: Job, i: Any, own: Tree) -> tuple[Tree, Tree]:
        """Its trainable weights, and a context: all its weights, its rows and its index in the model."""
        index = jnp.asarray((job.chunk * self.plan.pipeline + self.stage) * self.chunk_size + i, jnp.int32)
        weights = self.shared, own
        return select(self.trainable, weights), (weights, job.rows, index)

    def _is_top(self, chunk: int, i: Any) -> bool | None:
        if chunk < self.plan.interleave - 1 or (isinstance(i, int) and i < self.chunk_size - 1):
            return False
        return True if isinstance(i, int) and self.plan.pipeline == 1 else None

    def _apply(self, is_top: bool | None, trainable: Tree, x: Array, context: Tree) -> Array:
        weights, rows, index = context
        shared, own = merge(trainable, weights)
        return self.layer(shared, own, x, rows, index, is_top)

    def _forward(self, job: Job, i: Any, own: Tree, x: Array) -> tuple[Array, pullback.Residuals]:
        trainable, context = self._inputs(job, i, own)
        return pullback.forward(partial(self._apply, self._is_top(job.chunk, i)), trainable, x, context)

    def _residual_shapes(self, job: Job, i: Any, own: Tree, x: Array) -> pullback.Residuals:
        return jax.eval_shape(lambda own: self._forward(job, i, own, x)[1], own)


class ScannedLayers(Layers):
    """A chunk's weights are stacked, and one compiled layer loops over them."""

    def split(self, stacks: Tree) -> list[Tree]:
        return [
            jax.tree.map(lambda x, n=n: jnp.split(x, self.plan.interleave)[n], stacks)
            for n in range(self.plan.interleave)
        ]

    def join(self, chunks: list[Tree]) -> Tree:
        return jax.tree.map(lambda *each: jnp.concatenate(each), *chunks)

    def zero_gradients(self, weights: Tree) -> Tree:
        return float32_zeros(select(self.trainable[1], weights))

    def empty_activations(self, slots: int, job: Job, x: Array) -> Any:
        kinds = [self._kind(job._replace(chunk=chunk), x) for chunk in {0, self.plan.interleave - 1}]
        return activations.empty_buffers((slots, self.chunk_size), kinds)

    def apply(self, job: Job, x: Array) -> Array:
        def run_layer(i: Array, x: Array) -> Array:
            trainable, context = self._inputs(job, i, self._own(job, i))
            return self._apply(self._is_top(job.chunk, i), trainable, x, context)

        return lax.fori_loop(0, self.chunk_size, run_layer, x)

    def forward(self, job: Job, x: Array, saved: Any) -> tuple[Array, Any]:
        def run_layer(i: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
            y, residuals = self._forward(job, i, self._own(job, i), state[0])
            return y, activations.save(state[1], (job.slot, i), residuals)

        return lax.fori_loop(0, self.chunk_size, run_layer, (x, saved))

    def backward(self, job: Job, saved: Any, d: Gradients) -> Gradients:
        kind = self._kind(job, d.x)

        def run_layer(countdown: Array, d: Gradients) -> Gradients:
            i = self.chunk_size - 1 - countdown
            residuals = activations.load(saved, (job.slot, i), kind)
            (d_shared, d_own), dx = residuals.backward(*self._inputs(job, i, self._own(job, i)), d.x)
            if self.plan.gathers_layer_by_layer:
                d_own = self.matrices.scatter(d_own)
            sums = jax.tree.map(
                lambda stack, term: put(stack, (i,), take(stack, (i,)) + term), d.chunk, d_own
            )
            return Gradients(dx, add(d.shared, d_shared), sums)

        return lax.fori_loop(0, self.chunk_size, run_layer, d)

    def _own(self, job: Job, i: Array) -> Tree:
        own = at(job.weights, i)
        return at_least(jnp.bfloat16, self.matrices.gather(own) if self.plan.gathers_layer_by_layer else own)

    def _kind(self, job: Job, x: Array) -> pullback.Residuals:
        i = jnp.int32(0)
        return self._residual_shapes(job, i, jax.eval_shape(self._own, job, i), x)


@dataclass(frozen=True)
class UnrolledLayers(Layers):
    """A chunk's weights are a list of layers, and each layer is compiled apart.

    In a loop, a GPU copies each weight out of its stack, and adds each weight gradient to its sum in a pass
    of its own. Unrolled, every array stays where it is, the matmul that makes a gradient also adds it, and
    collectives can run beside another layer's work. The price is a longer compile.
    """

    lanes: int  # parts of a microbatch's rows; one's tensor collectives run beside the other's matmuls
    bucket_size: int  # under FSDP, layers whose matrices travel together

    def split(self, stacks: Tree) -> list[Tree]:
        count, size = self.plan.interleave * self.chunk_size, self.chunk_size
        layers = [jax.tree.map(lambda x, i=i: x[i], stacks) for i in range(count)]
        return [layers[start : start + size] for start in range(0, count, size)]

    def join(self, chunks: list[Tree]) -> Tree:
        return jax.tree.map(lambda *each: jnp.stack(each), *(layer for chunk in chunks for layer in chunk))

    def zero_gradients(self, weights: Tree) -> Tree:
        return [float32_zeros(select(self.trainable[1], own)) for own in weights]

    def empty_activations(self, slots: int, job: Job, x: Array) -> Any:
        """For each layer of a chunk, and each lane."""
        if self.plan.pipeline == 1:  # a microbatch goes back in the tick in which it went forward
            return None
        job, x, chunks = self._in_lanes(job)[0], self._in_lanes(x)[0], {0, self.plan.interleave - 1}
        kinds = [
            [self._kind(job._replace(chunk=chunk), i, x) for chunk in chunks] for i in range(self.chunk_size)
        ]
        return [[activations.empty_buffers((slots,), each) for _ in range(self.lanes)] for each in kinds]

    def forward(self, job: Job, x: Array, saved: Any) -> tuple[Array, Any]:
        jobs, gathered = self._in_lanes(job), dict[int, Tree]()
        residuals: list[list[pullback.Residuals]] = [[] for _ in range(self.chunk_size)]

        def lane(n: int, weights: dict[int, Tree], x: Array) -> Lane:
            for i, own in weights.items():
                x, kept = yield from self._run(partial(self._forward, jobs[n], i, self._widened(own), x))
                residuals[i].append(kept)
            return x

        def run_layers(weights: dict[int, Tree], xs: list[Array]) -> list[Array]:
            gathered.update(weights)
            return take_turns([lane(n, weights, x) for n, x in enumerate(xs)])

        xs, buckets = self._in_lanes(x), self._buckets(job)
        weights = self._gathered(buckets[0])
        for following in buckets[1:]:  # a prefetch, which must not be joined with the gather before it
            weights, xs = lax.optimization_barrier((weights, xs))
            weights, xs = overlapped(self._gathered, following, partial(run_layers, weights), xs)
        y = jnp.concatenate(run_layers(weights, xs))
        if self.plan.pipeline == 1:
            return y, [(gathered[i], kept) for i, kept in enumerate(residuals)]
        return y, [
            [activations.save(buffers, (job.slot,), x) for buffers, x in zip(*layer, strict=True)]
            for layer in zip(saved, residuals, strict=True)
        ]

    def backward(self, job: Job, saved: Any, d: Gradients) -> Gradients:
        jobs, dxs = self._in_lanes(job), self._in_lanes(d.x)

        def run_layers(weights: dict[int, Tree], d: Gradients) -> Gradients:
            d_shared, sums = d.shared, dict(d.chunk)

            def lane(n: int, dx: Array) -> Lane:
                nonlocal d_shared
                for i in reversed(weights):
                    if self.plan.pipeline > 1:
                        residuals = activations.load(saved[i][n], (job.slot,), self._kind(jobs[n], i, dx))
                    else:  # the barrier keeps XLA from undoing remat, which only repeats the forward pass
                        residuals, dx = lax.optimization_barrier((saved[i][1][n], dx))
                    inputs = self._inputs(jobs[n], i, self._widened(weights[i]))
                    (more_shared, d_own), dx = yield from self._run(partial(residuals.backward, *inputs, dx))
                    d_shared, sums[i] = (
                        add(d_shared, more_shared),
                        add(sums[i], d_own) if i in sums else d_own,
                    )
                    # Left to itself, XLA puts these sums off, and holds on to all their terms.
                    sums[i], dx = lax.optimization_barrier((sums[i], dx))
                return dx

            dxs = take_turns([lane(n, dx) for n, dx in enumerate(d.x)])
            return Gradients(dxs, d_shared, sums)

        if self.plan.gathers_layer_by_layer:
            d = self._backward_sharded(job, saved, run_layers, d._replace(x=dxs))
        else:
            d = run_layers(dict(enumerate(job.weights)), d._replace(x=dxs, chunk=dict(enumerate(d.chunk))))
        return Gradients(jnp.concatenate(d.x), d.shared, [d.chunk[i] for i in range(self.chunk_size)])

    def _run(self, layer_pass: Callable[[], Any]) -> Lane:
        return (yield from pausing(layer_pass)) if self.lanes > 1 else layer_pass()

    def _backward_sharded(
        self, job: Job, saved: Any, run_layers: Callable[..., Gradients], d: Gradients
    ) -> Gradients:
        """Beside each bucket's pass, the last one's gradients are reduce-scattered. With remat, the gathered
        weights are not kept from the forward pass, and the next bucket's are gathered again.
        """
        keeps, buckets, sums = (
            self.plan.recompute == "none",
            self._buckets(job)[::-1],
            dict(enumerate(d.chunk)),
        )

        def exchange(sent: tuple[dict[int, Tree], dict[int, Tree]]) -> Any:
            return self._gathered(sent[0]), {
                i: add(sums[i], self.matrices.scatter(x)) for i, x in sent[1].items()
            }

        weights, d = {i: saved[i][0] for i in buckets[0]}, d._replace(chunk={})
        for following in [*buckets[1:], {}]:
            sent, compute = ({} if keeps else following, d.chunk), partial(run_layers, weights)
            (gathered, reduced), d = overlapped(exchange, sent, compute, d._replace(chunk={}))
            weights, sums = {i: saved[i][0] for i in following} if keeps else gathered, sums | reduced
        return d._replace(chunk=sums | exchange(({}, d.chunk))[1])

    def _buckets(self, job: Job) -> list[dict[int, Tree]]:
        size = self.bucket_size if self.plan.gathers_layer_by_layer else self.chunk_size
        layers = list(enumerate(job.weights))
        return [dict(layers[start : start + size]) for start in range(0, self.chunk_size, size)]

    def _gathered(self, bucket: dict[int, Tree]) -> dict[int, Tree]:
        return {
            i: self.matrices.gather(own) if self.plan.gathers_layer_by_layer else own
            for i, own in bucket.items()
        }

    def _widened(self, own: Tree) -> Tree:
        return at_least(
            self.matrices.gradient_dtype if self.plan.gathers_layer_by_layer else jnp.float32, own
        )

    def _kind(self, job: Job, i: int, x: Array) -> pullback.Residuals:
        return self._residual_shapes(job, i, jax.eval_shape(self._widened, job.weights[i]), x)

    def _in_lanes(self, whole: Any) -> list[Any]:
        if isinstance(whole, Job):
            return [whole._replace(rows=rows) for rows in self._in_lanes(whole.rows)]
        return [jax.tree.map(lambda x, n=n: jnp.split(x, self.lanes)[n], whole) for n in range(self.lanes)]


def at_least(dtype: DTypeLike, weights: T) -> T:
    """XLA drops this cast, since the model casts back. It sets the type in which the gradients come."""
    return jax.tree.map(
        lambda x: x.astype(dtype) if x.dtype.itemsize < jnp.dtype(dtype).itemsize else x, weights
    )


def at(tree: T, index: Any) -> T:
    return jax.tree.map(lambda x: take(x, (index,)), tree)


def add(sums: T, terms: T) -> T:
    return jax.tree.map(jnp.add, sums, terms)


def float32_zeros(tree: T) -> T:
    return jax.tree.map(lambda x: jnp.zeros(x.shape), tree)
