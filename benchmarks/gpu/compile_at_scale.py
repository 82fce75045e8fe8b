"""Compiles the real train step for H100s that are not here, and reads it for faults.

JAX_PLATFORMS=cpu python -m benchmarks.gpu.compile_at_scale [NUMBER...]

It needs the cuda extra, and no GPU.
"""

import resource
import sys
import time
from typing import NamedTuple

from benchmarks.gpu.program import faults
from pangu_jax import Config, load_config
from pangu_jax.planning import hardware_named, program_of, workload_of
from pangu_jax.training.compile_only import compile_step
from partitioning.plan import Plan
from partitioning.planner.search import Estimate
from partitioning.schedule import useful_share

LEAN = {"optimizer_shard": True, "recompute": "selective"}


class Case(NamedTuple):
    model: str
    optimizer: str
    plan: Plan

    @property
    def config(self) -> Config:
        return load_config(self.model, {"optimizer.name": self.optimizer})


def of_200b(data: int, optimizer: str = "adamw") -> Case:
    plan = Plan(data=data, tensor=8, pipeline=16, microbatches=512 // data, interleave=4, **LEAN)
    return Case("200b", optimizer, plan)


CASES = (
    of_200b(16),
    of_200b(16, "muon"),
    Case("350m", "muon", Plan(recompute="none")),
    Case("2.6b", "adamw", Plan(microbatches=128, recompute="selective")),
    Case("13b", "adamw", Plan(data=8, microbatches=32, **LEAN)),
    of_200b(8),
    of_200b(32),
)


def main(cases: list[Case]) -> None:
    faulty, hardware = 0, hardware_named("h100")
    for case in cases:
        config, plan, start = case.config, case.plan, time.perf_counter()
        compiled = compile_step(config, plan, "h100")
        found = faults(config, plan, compiled.module)
        faulty += bool(found)
        print(
            f"{case.model} with {case.optimizer} on {plan.chips:,} chips, {plan}: "
            f"{compiled.memory_gib:.1f} GiB a chip "
            f"({Estimate(program_of(config, hardware), hardware, plan).memory_gib:.1f} predicted), "
            f"{useful_share(plan, workload_of(config)):.3f} useful, {time.perf_counter() - start:.0f} s, "
            f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB of host memory so far",
            *(found or ["no fault"]),
            sep="\n  ",
            flush=True,
        )
    sys.exit(f"{faulty} programs have faults" if faulty else 0)


if __name__ == "__main__":
    main([CASES[int(number)] for number in sys.argv[1:]] or list(CASES))
