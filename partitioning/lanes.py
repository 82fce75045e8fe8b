"""Two halves of a microbatch take turns, so that one's tensor collectives run beside the other's matmuls.

A tensor-parallel layer alternates between matmuls, which end in a reduce-scatter, and collectives, which end
in an all-gather. Left alone, XLA runs two halves in step, and both wait at once. So each half's pass is a
generator that pauses at those points, one half starts a turn ahead, and a barrier joins them at each pause.
"""

from collections.abc import Callable, Generator
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Literal, subjaxprs

Lane = Generator[Array, Array, Any]  # pauses with a value, and goes on with that value past the barrier

CALLS = {"jit", "closed_call", "checkpoint", "remat2"}
COLLECTIVES = {"all_gather", "reduce_scatter"}


def take_turns(lanes: list[Lane]) -> list[Any]:
    """What each lane returns."""
    paused: dict[int, Any] = {}
    results: dict[int, Any] = {}
    while len(results) < len(lanes):
        if len(paused) + len(results) < len(lanes):  # a lane starts at each turn
            paused[len(paused) + len(results)] = None
        for n, value in list(paused.items()):
            try:
                paused[n] = lanes[n].send(value)
            except StopIteration as end:
                results[n] = end.value
                del paused[n]
        if len(lanes) > 1:
            paused, results = lax.optimization_barrier((paused, results))
    return [results[n] for n in range(len(lanes))]


def pausing(function: Callable[[], Any]) -> Lane:
    """`function()`, one operation at a time."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), (yield from _evaluate(traced, [])))


def _evaluate(traced: Any, arguments: list[Array]) -> Lane:
    jaxpr = getattr(traced, "jaxpr", traced)
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(traced, "consts", ()), *arguments], strict=True)
    )

    def read(variables: list[Any]) -> list[Any]:
        return [x.val if isinstance(x, Literal) else values[x] for x in variables]

    ahead = [step.primitive.name for step in jaxpr.eqns if step.primitive.name in COLLECTIVES]
    for step in jaxpr.eqns:
        name, inputs = step.primitive.name, read(step.invars)
        if name in CALLS and _communicates(inner := step.params.get("jaxpr") or step.params["call_jaxpr"]):
            outputs = yield from _evaluate(inner, inputs)
        else:
            if name == "reduce_scatter":
                inputs = [(yield inputs[0])]
            with step.ctx.manager:
                outputs = step.primitive.bind(*inputs, **step.primitive.get_bind_params(step.params))
            outputs = outputs if step.primitive.multiple_results else [outputs]
            # Remat gathers several values in a row, and only the last of them begins the matmuls.
            if name in COLLECTIVES and ahead.pop(0) == "all_gather" and ahead[:1] == ["reduce_scatter"]:
                outputs = [(yield outputs[0])]
        values.update(zip(step.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


def _communicates(traced: Any) -> bool:
    jaxpr = getattr(traced, "jaxpr", traced)
    names = {step.primitive.name for step in jaxpr.eqns}
    return bool(names & COLLECTIVES) or any(map(_communicates, subjaxprs(jaxpr)))
