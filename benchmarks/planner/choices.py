"""The planner's choice beside each hand-tuned plan: Megatron-LM's, and that of PanGu-α's authors.

python -m benchmarks.planner.choices
"""

from dataclasses import replace
from typing import NamedTuple

from benchmarks.planner.runs import MEGATRON_H100, SC21, SELECTIVE_RECOMPUTATION, Run
from pangu_jax import load_config
from pangu_jax.planning import hardware_named, search_for
from partitioning.plan import Plan
from partitioning.planner.search import Estimate, fastest

AUTHORS = Plan(data=16, tensor=8, pipeline=16, microbatches=32, optimizer_shard=True, recompute="full")


class Standing(NamedTuple):
    """A published plan, as this project's executor would run it."""

    published: Estimate
    problem: str | None  # why `train` would refuse it
    rivals: list[Estimate]  # that fit, and use only what the run's own software had
    best: Estimate  # of all plans

    @property
    def ahead(self) -> list[Plan]:
        return [rival.plan for rival in self.rivals if fastest(rival) < fastest(self.published)]

    @property
    def slowdown(self) -> float:
        return self.published.time.total / self.rivals[0].time.total - 1


def standing(run: Run) -> Standing:
    first = run.plans[0]
    search = search_for(run.config, hardware_named(run.hardware), first.chips)
    if run.hardware == "a100":  # Megatron-LM had no optimizer sharding yet, and the tables state the rest
        plans, had = run.plans, {"recompute": first.recompute, "optimizer_shard": False}
    else:  # only the mesh is stated
        mesh = {"tensor": first.tensor, "pipeline": first.pipeline}
        plans, had = (*replace(search, fixed=mesh).plans(), *run.plans), {}

    def problem(estimate: Estimate) -> str | None:
        return next(estimate.plan.problems(search.program.work, first.chips), None)

    published = min(
        (Estimate(search.program, search.hardware, plan) for plan in plans),
        key=lambda estimate: (not estimate.fits, bool(problem(estimate)), estimate.time.total),
    )
    return Standing(published, problem(published), replace(search, fixed=had).ranked, search.ranked[0])


def against_megatron() -> None:
    for run in (*SC21, *SELECTIVE_RECOMPUTATION, *MEGATRON_H100):
        result = standing(run)
        published, problem, rivals, best = result
        print(
            f"{run.hardware} {run.name}: {published.memory_gib:.0f} GiB, fits: {published.fits}, "
            f"rank {len(result.ahead) + 1} of {len(rivals)}, {result.slowdown:+.0%} on the first, "
            f"{published.time.total / best.time.total - 1:+.0%} on the best of all"
            f"\n  published {published.plan}{f' (refused: {problem})' if problem else ''}"
            f"\n  first     {rivals[0].plan}\n  best      {best.plan}"
        )


def against_the_authors() -> None:
    search = search_for(load_config("200b"), hardware_named("ascend910"), AUTHORS.chips)
    theirs = Estimate(search.program, search.hardware, AUTHORS)
    print("\n200B on 2,048 Ascend 910s")
    for name, estimate in (("authors", theirs), ("planner", search.ranked[0])):
        parts = ", ".join(f"{part} {seconds:.2f}" for part, seconds in estimate.time._asdict().items())
        print(
            f"{name}: {estimate.plan}\n  {estimate.memory_gib:.1f} GiB, {estimate.time.total:.2f} s "
            f"({parts}), MFU {estimate.mfu:.1%}, {theirs.time.total / estimate.time.total:.2f}x"
        )


if __name__ == "__main__":
    against_megatron()
    against_the_authors()
