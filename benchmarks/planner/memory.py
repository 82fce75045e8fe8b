"""Predicted memory beside the GPU compiler's. It needs the `cuda` extra, but no GPU.

JAX_PLATFORMS=cpu python -m benchmarks.planner.memory [NUMBER...]
"""

import sys
from typing import NamedTuple

from pangu_jax import Config, load_config
from pangu_jax.planning import hardware_named, program_of
from pangu_jax.training.compile_only import compile_step
from partitioning.plan import Plan
from partitioning.planner.search import Estimate


class Case(NamedTuple):
    model: str
    batch_size: int
    fields: tuple  # data, tensor, pipeline, microbatches, interleave, optimizer_shard, recompute
    chip: str = "h100"

    @property
    def config(self) -> Config:
        return load_config(self.model, {"train.batch_size": self.batch_size})

    @property
    def estimate(self) -> Estimate:
        hardware, plan = hardware_named(self.chip), Plan(**dict(zip(vars(Plan()), self.fields, strict=True)))
        return Estimate(program_of(self.config, hardware), hardware, plan)


CASES = (
    Case("350m", 32, (1, 1, 1, 1, 1, False, "none")),
    Case("350m", 32, (1, 1, 1, 16, 1, False, "selective")),
    Case("350m", 256, (8, 1, 1, 1, 1, True, "full")),
    Case("2.6b", 1024, (1, 1, 1, 256, 1, False, "selective")),
    Case("2.6b", 1024, (4, 2, 1, 16, 1, False, "none")),
    Case("2.6b", 1024, (8, 1, 4, 32, 2, True, "selective")),
    Case("13b", 1024, (8, 1, 1, 16, 1, True, "selective")),
    Case("13b", 1024, (4, 8, 1, 8, 1, True, "full")),
    Case("13b", 1024, (1, 2, 4, 256, 5, False, "none")),
    Case("200b", 512, (16, 8, 16, 32, 1, True, "full")),
    Case("200b", 512, (16, 8, 16, 32, 4, True, "selective")),
    Case("200b", 512, (32, 8, 1, 4, 1, True, "selective")),
    # The planner's own choices where memory is tight.
    Case("13b", 1024, (4, 2, 1, 16, 1, True, "selective")),
    Case("200b", 512, (1, 8, 8, 256, 2, False, "selective")),
    Case("350m", 32, (1, 1, 1, 8, 1, False, "none"), chip="t4"),
)


def main(numbers: list[int]) -> None:
    for number in numbers or range(len(CASES)):
        case = CASES[number]
        estimate = case.estimate
        predicted, compiled = (
            estimate.memory_gib,
            compile_step(case.config, estimate.plan, case.chip).memory_gib,
        )
        print(
            f"{number:2} {case.model} on {case.chip}, {estimate.plan}: predicted {predicted:.2f} GiB, "
            f"compiled {compiled:.2f} ({predicted / compiled - 1:+.1%}) "
            f"of {estimate.hardware.memory_gib:.1f}; said to fit: {estimate.fits}",
            flush=True,
        )


if __name__ == "__main__":
    main([int(number) for number in sys.argv[1:]])
