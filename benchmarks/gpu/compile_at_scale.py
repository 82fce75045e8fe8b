"""Compiles the step that `train` would run on H100s that are not here, replays it, and reads it for faults.

JAX_PLATFORMS=cpu python -m benchmarks.gpu.compile_at_scale [NUMBER...] [FIELD=VALUE...]

A field changes each config, as in train.dtype=float8. It needs the cuda extra, and no GPU.
"""

import sys
import time
from typing import NamedTuple

from benchmarks.gpu.program import faults
from pangu_jax import load_config
from pangu_jax.planning import hardware_named, search_for
from pangu_jax.training.compile_only import compile_step
from partitioning.planner.replay import replay
from partitioning.schedule import useful_share


class Run(NamedTuple):
    model: str
    chips: int
    rows: int


RUNS = Run("2.6b", 512, 1024), Run("13b", 1024, 1024), Run("200b", 2048, 512), Run("200b", 2048, 4096)


def report(run: Run, fields: dict[str, str]) -> list[str]:
    config, hardware = load_config(run.model, {"train.batch_size": run.rows} | fields), hardware_named("h100")
    chosen, start = search_for(config, hardware, run.chips).ranked[0], time.process_time()
    compiled = compile_step(config, chosen.plan, "h100")
    played, found = (
        replay(compiled.module, chosen.plan, hardware),
        faults(config, chosen.plan, compiled.module),
    )
    seconds, hidden = played.step_seconds, 1 - played.parts["exposed"] / played.communication_seconds
    print(
        f"{run.model} on {run.chips:,} chips, {run.rows:,} rows: {chosen.plan}",
        f"replayed {seconds * 1e3:,.1f} ms, MFU {chosen.mfu_at(seconds):.1%}, {hidden:.0%} hidden",
        ", ".join(f"{part} {x * 1e3:,.1f}" for part, x in played.parts.items()),
        f"planner {chosen.time.total / seconds - 1:+.1%}; {compiled.memory_gib:.1f} GiB a chip "
        f"({chosen.memory_gib:.1f} predicted); {useful_share(chosen.plan, chosen.program.work):.3f} useful; "
        f"{time.process_time() - start:.0f} s of processor time",
        *(found or ["no fault"]),
        sep="\n  ",
        flush=True,
    )
    return found


if __name__ == "__main__":
    runs = [RUNS[int(word)] for word in sys.argv[1:] if word.isdecimal()] or RUNS
    changes = dict(word.split("=") for word in sys.argv[1:] if "=" in word)
    faulty = sum(bool(report(run, changes)) for run in runs)
    sys.exit(f"{faulty} programs have faults" if faulty else 0)
