"""Fits the planner's efficiencies to published runs, and reports its error on runs that it has not seen.

python -m benchmarks.planner.accuracy
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import least_squares

from benchmarks.planner.runs import MEGATRON_H100, MPT, SC21, SELECTIVE_RECOMPUTATION, Run
from partitioning.planner.hardware import HARDWARE, Hardware

A100_CONSTANTS = ("matmul_efficiency", "memory_efficiency", "link_efficiency")
H100_CONSTANTS = ("matmul_efficiency",)  # its runs hide their collectives, so they say little of the links


def fit(runs: Sequence[Run], constants: Sequence[str]) -> Hardware:
    def having(values: Sequence[float]) -> Hardware:
        return replace(HARDWARE[runs[0].hardware], **dict(zip(constants, map(float, values), strict=True)))

    def log_ratios(values: Sequence[float]) -> list[float]:
        return [np.log(run.predicted(having(values)) / run.seconds) for run in runs]

    return having(least_squares(log_ratios, [0.7] * len(constants), bounds=(0.05, 1)).x)


def leave_one_out(runs: Sequence[Run], constants: Sequence[str]) -> list[float]:
    return [run.predicted(fit([other for other in runs if other is not run], constants)) for run in runs]


def errors(runs: Sequence[Run], predictions: Sequence[float]) -> np.ndarray:
    return np.divide(predictions, [run.seconds for run in runs]) - 1


def report(title: str, runs: Sequence[Run], predictions: Sequence[float]) -> None:
    relative = errors(runs, predictions)
    print(f"\n{title}: mean error {np.abs(relative).mean():.1%}, worst {np.abs(relative).max():.1%}")
    for run, predicted, error in zip(runs, predictions, relative, strict=True):
        print(f"  {run.name:16} published {run.seconds:7.2f} s  predicted {predicted:7.2f} s  {error:+6.1%}")


def main() -> None:
    for runs, constants in ((SC21, A100_CONSTANTS), (MEGATRON_H100, H100_CONSTANTS)):
        fitted = fit(runs, constants)
        for name in constants:
            table = getattr(HARDWARE[fitted.name], name)
            print(f"{fitted.name} {name}: fitted {getattr(fitted, name):.3f}, in the table {table}")
    for title, runs in (
        ("A100, Megatron-LM 2021 (fitted)", SC21),
        ("A100, Megatron-LM 2022 (held out)", SELECTIVE_RECOMPUTATION),
        ("MPT (held out)", MPT),
    ):
        report(title, runs, [run.predicted() for run in runs])
    report("H100, Megatron-Core (each left out)", MEGATRON_H100, leave_one_out(MEGATRON_H100, H100_CONSTANTS))


if __name__ == "__main__":
    main()
