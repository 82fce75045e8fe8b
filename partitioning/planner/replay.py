"""The time of a compiled step, by going through it in the compiler's own order, once for each pipeline stage.

As in XLA's runtime, a chip has a stream for kernels and one for each communication domain's collectives.
Each runs its work in order. A collective among stages begins only when those that take part have reached it.
The replay knows nothing of the model or the executor, so only a better program can shorten it.
"""

from collections import defaultdict
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from partitioning.compiled.hlo import Computation, Instruction, Module, groups_of
from partitioning.compiled.integers import DependsOnDataError, Frame, Lazy
from partitioning.plan import Plan
from partitioning.planner.hardware import Hardware
from partitioning.planner.roofline import Rates, Roofline

# A GPU waits while its host reads a branch's index or a loop's condition. An order of magnitude, not fitted.
DECISION_SECONDS = 20e-6

Span = tuple[float, float]


class Kernels(NamedTuple):
    seconds: dict[str, float]  # of several in a row, by kind


class Collective(NamedTuple):
    name: str
    stream: str
    seconds: float
    peers: list[list[int]] | None  # for each stage, the stages that it meets; None if only itself


class Wait(NamedTuple):
    name: str


@dataclass
class Timeline:
    """Of one chip in a stage."""

    now: float = 0.0
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # see `Replay.parts`
    busy: list[Span] = field(default_factory=list)
    exposed: list[Span] = field(default_factory=list)  # waiting while a transfer is under way
    transfers: dict[str, list[Span]] = field(default_factory=lambda: defaultdict(list))  # by stream

    def compute(self, seconds: dict[str, float]) -> None:
        for kind, part in seconds.items():
            self.seconds[kind] += part
        self.busy.append((self.now, self.now + sum(seconds.values())))
        self.now = self.busy[-1][1]

    def wait(self, stream: str, until: float) -> None:
        if until <= self.now:
            return
        self.seconds["idle"] += until - self.now
        for start, end in reversed(self.transfers[stream]):
            if end <= self.now:
                break
            if (start := max(start, self.now)) < (end := min(end, until)):
                self.exposed.append((start, end))
                self.seconds["exposed"] += end - start
                self.seconds["idle"] -= end - start
        self.now = until


class Replay(NamedTuple):
    stages: list[Timeline]

    @property
    def step_seconds(self) -> float:
        return max(stage.now for stage in self.stages)

    @property
    def parts(self) -> dict[str, float]:
        """Seconds of the average stage, which add up to the step."""
        kinds = "matmul", "attention", "memory", "decisions", "exposed"
        parts = {kind: float(np.mean([stage.seconds[kind] for stage in self.stages])) for kind in kinds}
        return parts | {"idle": max(0.0, self.step_seconds - sum(parts.values()))}

    @property
    def communication_seconds(self) -> float:
        spans = (span for stage in self.stages for stream in stage.transfers.values() for span in stream)
        return sum(end - start for start, end in spans) / len(self.stages)


def replay(module: Module, plan: Plan, hardware: Hardware, rates: Rates | None = None) -> Replay:
    player = _Player(module, plan, Roofline(module, hardware, plan.chips, rates or Rates()))
    timelines = [Timeline() for _ in range(plan.pipeline)]
    entry = module.computations[module.entry]
    runs = [player.run(Frame(module, entry, n * plan.tensor, []), each) for n, each in enumerate(timelines)]
    starts: list[float | None] = [None] * plan.pipeline
    while any(arrivals := [_resume(run, start) for run, start in zip(runs, starts, strict=True)]):
        if len({arrival and arrival[0].name for arrival in arrivals}) > 1:
            raise RuntimeError("the stages reach different collectives, so the program would hang")
        times, peers = [arrival[1] for arrival in arrivals], arrivals[0][0].peers
        starts = [max(times[stage] for stage in met) for met in peers]
    return Replay(timelines)


# Yields each collective among stages with the time at which it is ready, and is told when it begins.
Run = Generator[tuple[Collective, float], float, None]


def _resume(run: Run, start: float | None) -> Any:
    try:
        return run.send(start)  # type: ignore[arg-type]
    except StopIteration:
        return None


class _Player:
    def __init__(self, module: Module, plan: Plan, roofline: Roofline) -> None:
        self.module, self.plan, self.roofline = module, plan, roofline
        self.steps = cache(self._steps)

    def run(self, frame: Frame, timeline: Timeline) -> Run:
        ends: dict[str, tuple[str, float]] = {}
        for step in self.steps(frame.computation):
            match step:
                case Kernels(seconds):
                    timeline.compute(seconds)
                case Collective(name, stream, seconds, peers):
                    queue = timeline.transfers[stream]
                    start = max(timeline.now, queue[-1][1] if queue else 0.0)
                    if peers:
                        start = yield step, start
                    queue.append((start, start + seconds))
                    ends[name] = stream, start + seconds
                case Wait(name):
                    timeline.wait(*ends[name])
                case Instruction(opcode="while"):
                    frame.outputs[step.name] = yield from self._loop(frame, step, timeline)
                case Instruction():
                    frame.outputs[step.name] = yield from self._branch(frame, step, timeline)

    def _branch(self, frame: Frame, x: Instruction, timeline: Timeline) -> Generator[Any, float, Lazy]:
        callees, arguments = self.module.callees(x), list(map(frame.lazy, x.operands))
        index = len(callees) - 1  # for an index out of range, as in XLA, and for one that follows from data
        if x.opcode == "conditional":
            timeline.compute({"decisions": DECISION_SECONDS})
            with suppress(DependsOnDataError):
                index = chosen if 0 <= (chosen := int(arguments[0]())) < len(callees) else index
            arguments = [arguments[1 + index if x.attribute("branch_computations") else 2 - index]]
        branch = frame.call(callees[index], *arguments)
        yield from self.run(branch, timeline)
        return branch.result

    def _loop(self, frame: Frame, loop: Instruction, timeline: Timeline) -> Generator[Any, float, Lazy]:
        (condition, body), state = self.module.callees(loop), frame.lazy(loop.operands[0])
        is_counted, iterations = "known_trip_count" in loop.attributes, 0
        while True:
            if not is_counted:
                timeline.compute({"decisions": DECISION_SECONDS})
            try:
                goes_on = bool(frame.call(condition, state).result())
            except DependsOnDataError:  # such as tuning's loop over blocks of scored tokens
                goes_on = iterations == 0
            if not goes_on:
                return state
            iteration = frame.call(body, state)
            yield from self.run(iteration, timeline)
            state, iterations = iteration.result, iterations + 1

    def _steps(self, computation: Computation) -> list[Kernels | Collective | Wait | Instruction]:
        steps: list[Kernels | Collective | Wait | Instruction] = []
        for x in computation:
            if collective := self.module.collective(x):
                operands = [array for operand in computation.operands(x) for array in operand.results]
                seconds = self.roofline.transfer_seconds(operands, collective)
                stream = "fabric" if "SCALE_UP" in x.attribute("communication_domain") else "default"
                steps.append(Collective(x.name, stream, seconds, self._peers(collective)))
                if not x.opcode.endswith("-start"):
                    steps.append(Wait(x.name))
            elif x.opcode.endswith("-done"):
                if self.module.collective(computation.operands(x)[0]):
                    steps.append(Wait(x.operands[0]))
            elif x.opcode in ("while", "conditional", "call"):
                steps.append(x)
            elif (cost := self.roofline.kernel(computation, x)).seconds:
                if not (steps and isinstance(kernels := steps[-1], Kernels)):
                    steps.append(kernels := Kernels(defaultdict(float)))
                kernels.seconds[cost.kind] += cost.seconds
        return steps

    def _peers(self, collective: Instruction) -> list[list[int]] | None:
        stages = np.unique(groups_of(collective) // self.plan.tensor % self.plan.pipeline, axis=0)
        peers = [
            np.unique([n, *stages[(stages == n).any(1)].ravel()]).tolist() for n in range(self.plan.pipeline)
        ]
        return peers if any(len(met) > 1 for met in peers) else None
