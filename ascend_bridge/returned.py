"""Reading what the runner saved, to bring a run back."""

from dataclasses import dataclass
from typing import Any

from etils import epath

from ascend_bridge.export import strategy_of
from ascend_bridge.ranks import gather
from ascend_bridge.runner import folder
from ascend_bridge.runner.errors import RunnerError
from ascend_bridge.runner.plan import RunPlan
from input_pipeline.io.errors import UserError
from input_pipeline.io.tensors import LazyTensor, require_shapes


@dataclass(frozen=True)
class Returned:
    plan: RunPlan
    progress: folder.Progress
    tensors: dict[str, LazyTensor]  # weights and moments
    metrics: str


def read_returned(export: epath.Path, step: int | None) -> Returned:
    """By default, the newest whole checkpoint."""
    try:
        return _read(export, step)
    except RunnerError as error:
        raise UserError(str(error)) from None


def _read(export: epath.Path, step: int | None) -> Returned:
    plan = RunPlan.read(export / folder.PLAN)
    place: Any = export  # the runner knows only pathlib, whose methods these paths share
    checkpoints = folder.Checkpoints(place)
    if not (steps := [number for number in checkpoints.steps() if number]):
        raise UserError(f"{export} has no checkpoint of a trained step yet")
    if step is not None and step not in steps:
        raise UserError(f"{export} has no whole checkpoint of step {step}; it has steps {steps}")
    step = step or steps[-1]
    tensors = gather(epath.Path(checkpoints.path_of(step)), strategy_of(plan))
    require_shapes(tensors, plan.state_shapes(), checkpoints.path_of(step))
    metrics = folder.metrics_up_to(
        (export / folder.METRICS).read_bytes().decode("utf-8-sig", "replace"), step
    )
    return Returned(plan, checkpoints.progress(step), tensors, metrics)
