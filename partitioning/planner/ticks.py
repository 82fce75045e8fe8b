"""The schedule table, reduced to what the cost of a step depends on."""

from collections import Counter
from functools import cache
from typing import NamedTuple

import numpy as np

from partitioning.plan import Plan
from partitioning.schedule import one_forward_one_backward, tick_costs

FORWARD, BACKWARD, HEAD = 1, 2, 4  # bits of a job: what one stage does in one tick
# A microbatch is back within two groups of `stages`, so from the third on, each adds the same ticks.
STEADY_GROUPS = 2


class Ticks(NamedTuple):
    kinds: Counter[tuple[int, ...]]  # how many ticks have each set of jobs among their stages
    slots: int

    @property
    def total(self) -> int:
        return self.kinds.total()

    def seconds(self, forward: float, backward: float, head: float) -> float:
        """Each tick waits for its slowest stage."""
        costs = [h + b + f for h in (0, head) for b in (0, backward) for f in (0, forward)]  # by job
        return sum(count * max(costs[job] for job in jobs) for jobs, count in self.kinds.items())


def ticks_of(plan: Plan) -> Ticks:
    return _ticks(plan.pipeline, plan.microbatches, plan.interleave)


@cache
def _ticks(stages: int, microbatches: int, interleave: int) -> Ticks:
    extra_groups = microbatches // stages - STEADY_GROUPS
    if extra_groups < 2:
        return _read_table(stages, microbatches, interleave)
    short, longer = (_ticks(stages, microbatches - (extra_groups - n) * stages, interleave) for n in (0, 1))
    added = {jobs: count * extra_groups for jobs, count in (longer.kinds - short.kinds).items()}
    return Ticks(short.kinds + Counter(added), longer.slots)


def _read_table(stages: int, microbatches: int, interleave: int) -> Ticks:
    schedule = one_forward_one_backward(stages, microbatches, interleave)
    jobs = tick_costs(schedule, FORWARD, BACKWARD, HEAD).astype(np.int64)
    sets = Counter(np.bitwise_or.reduce(1 << jobs, axis=1).tolist())
    kinds = {tuple(job for job in range(2 * HEAD) if bits >> job & 1): n for bits, n in sets.items()}
    return Ticks(Counter(kinds), schedule.slots)
