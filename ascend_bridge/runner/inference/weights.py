"""Whole weights, from an export for inference or from the rank files of a training checkpoint."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from .. import folder
from ..errors import RunnerError
from ..layout import Shape
from ..plan import RunPlan
from ..shape import ModelShape


def weight_reader(export: Path, model: ModelShape, step: int | None) -> Callable[[str], np.ndarray]:
    """Reads one tensor at a time, by name."""
    shapes = model.parameters()
    if not (export / folder.PLAN).exists():
        if step is not None:
            raise RunnerError(f"{export} holds one set of weights, and no steps; leave out --step")
        return lambda name: _read(export / folder.WEIGHTS, name, shapes[name])

    plan, checkpoints = RunPlan.read(export / folder.PLAN), folder.Checkpoints(export)
    if not (steps := checkpoints.steps()):
        raise RunnerError(f"{export} has no weights yet; train it with launch.sh first")
    if step is not None and step not in steps:
        raise RunnerError(f"{export} has no whole checkpoint of step {step}; it has steps {steps}")
    chosen = steps[-1] if step is None else step

    def gather(name: str) -> np.ndarray:
        layout, whole = plan.layout_of(name, shapes[name]), np.empty(shapes[name], np.float32)
        for rank, region in layout.distinct_regions(whole.shape):
            path = checkpoints.rank_file(chosen, plan.stage_of(name) * layout.ranks + rank)
            whole[region] = _read(path, name, whole[region].shape)
        return whole

    return gather


def _read(path: Path, name: str, shape: Shape) -> np.ndarray:
    try:
        values = _opened(path).get_tensor(name)
    except (SafetensorError, FileNotFoundError) as error:
        raise RunnerError(f"{path} is missing or truncated ({error})") from None
    if values.shape != shape:
        raise RunnerError(f"{path}: {name} has shape {list(values.shape)}, where {list(shape)} is expected")
    return values


@cache
def _opened(path: Path) -> Any:
    return safe_open(path, "numpy")
