"""Fits the replay's rates to training steps timed on an H100, and gives its error on each step left out.

JAX_PLATFORMS=cpu python -m benchmarks.planner.replay    (needs the cuda extra, but no GPU)
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from pangu_jax import load_config
from pangu_jax.training.compile_only import compile_step
from partitioning.compiled.hlo import Module
from partitioning.plan import Plan
from partitioning.planner.hardware import HARDWARE
from partitioning.planner.replay import Replay, replay
from partitioning.planner.roofline import Rates

SHARE_WEIGHT = 0.3  # a profile's shares are rougher than a step's time


class Measured(NamedTuple):
    """As docs/performance.md gives it."""

    config: str
    rows: int
    microbatches: int
    tokens_per_second: int
    matmul_share: float | None = None

    @property
    def seconds(self) -> float:
        return self.rows * 1024 / self.tokens_per_second


STEPS = (
    Measured("2.6b", 64, 16, 32_200, 0.76),
    Measured("350m", 128, 4, 204_500, 0.65),
    Measured("350m", 128, 16, 191_900),
    Measured("350m", 16, 1, 161_900),
)


def compiled(step: Measured) -> Module:
    config = load_config(step.config, {"train.batch_size": step.rows})
    return compile_step(config, Plan(microbatches=step.microbatches), "h100").module


def played(module: Module, rates: Rates) -> Replay:
    return replay(module, Plan(), HARDWARE["h100"], rates)


def fitted(modules: dict[Measured, Module]) -> Rates:
    def rates(x: np.ndarray) -> Rates:
        return Rates(*(x * [1, 1, 1e-6]).round(7).tolist())

    def errors(x: np.ndarray) -> list[float]:
        found = []
        for step, module in modules.items():
            result = played(module, rates(x))
            found.append(result.step_seconds / step.seconds - 1)
            if step.matmul_share:
                found.append(
                    SHARE_WEIGHT * (result.parts["matmul"] / result.step_seconds - step.matmul_share)
                )
        return found

    bounds = [0.3, 0.3, 0], [1, 1, 20]
    return rates(least_squares(errors, [0.7, 0.8, 3], bounds=bounds, diff_step=0.01, max_nfev=4).x)


def main() -> None:
    modules = {step: compiled(step) for step in STEPS}
    print(f"fitted to all: {fitted(modules)}\nin use:        {Rates()}")
    for step, module in modules.items():
        left_out = fitted({other: x for other, x in modules.items() if other != step})
        errors = (played(module, rates).step_seconds / step.seconds - 1 for rates in (Rates(), left_out))
        print("{} × {} rows in {} microbatches: {:+.1%} in use, {:+.1%} left out".format(*step[:3], *errors))


if __name__ == "__main__":
    main()
