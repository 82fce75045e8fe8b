"""The training loop. It skips, validates, saves and reports at the same steps as the JAX one."""

import dataclasses
import json
import logging
import math
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from . import folder
from .data import Data, dropout_keys
from .errors import RunnerError
from .initial import initial_piece
from .trainer import Trainer

logger = logging.getLogger(__name__)


def train(export: Path, trainer: Trainer, stop_at: int | None) -> None:
    recipe, cluster = trainer.plan.recipe, trainer.cluster
    data, checkpoints = Data(export, trainer.plan), folder.Checkpoints(export)
    rates, metrics = np.load(export / folder.LEARNING_RATES), export / folder.METRICS
    _start_or_resume(trainer, checkpoints)
    if cluster.reports:
        folder.write_whole(
            metrics, folder.metrics_up_to(metrics.read_text("utf-8-sig", "replace"), trainer.progress.step)
        )
    steps = range(
        trainer.progress.step + 1, (recipe.steps if stop_at is None else min(recipe.steps, stop_at)) + 1
    )
    saved_at = time.monotonic()

    for step in steps:
        line = _train_step(trainer, data, step, float(rates[step - 1]))
        if step % recipe.eval_every == 0 or step == recipe.steps:
            line["validation_loss"] = _validation_loss(trainer, data)
        trainer.progress = dataclasses.replace(
            trainer.progress, step=step, validation_loss=line.get("validation_loss")
        )
        diverged, overdue = cluster.anyone(
            cluster.reports and _has_diverged(line),
            time.monotonic() - saved_at > recipe.checkpoint_minutes * 60,
        )
        if diverged:
            raise RunnerError(
                f"the loss or its gradient is not finite at step {step}, so the run stopped unsaved. "
                f"To pass over that batch, add {step} to skip_steps in {folder.PLAN} and launch again"
            )
        if cluster.reports:
            _report(metrics, line)
        if overdue or step % recipe.checkpoint_every == 0 or step == steps[-1]:
            trainer.save(checkpoints)
            saved_at = time.monotonic()
    logger.info("%s is at step %d of %d", export, trainer.progress.step, recipe.steps)


def _start_or_resume(trainer: Trainer, checkpoints: folder.Checkpoints) -> None:
    if saved := checkpoints.steps():
        trainer.restore(checkpoints, saved[-1])
        logger.info("resuming from step %d", saved[-1])
    elif trainer.plan.starts_fresh:
        trainer.start(partial(initial_piece, trainer.plan))
    else:
        raise RunnerError(
            f"{checkpoints.export} has lost the checkpoint that it was exported with; copy it again"
        )


def _train_step(trainer: Trainer, data: Data, step: int, rate: float) -> dict[str, Any]:
    plan, started, scale = trainer.plan, time.perf_counter(), trainer.progress.loss_scale
    line = {"step": step, "loss": None, "grad_norm": None, "learning_rate": rate, "tokens_per_second": 0.0}
    if step in plan.recipe.skip_steps:
        return line
    rows = data.rows(step)
    result = trainer.update(rows, dropout_keys(plan, step), rate)
    line["loss"], line["grad_norm"] = result.loss, result.grad_norm if result.is_finite else math.inf
    line["tokens_per_second"] = rows.ids.size / (time.perf_counter() - started)
    return line | ({"loss_scale": scale} if plan.recipe.dtype == "float16" and scale > 1 else {})


def _validation_loss(trainer: Trainer, data: Data) -> float:
    sums = np.zeros(2)
    for rows in data.validation_batches():
        sums += rows.weights.sum() * np.array([trainer.run(rows).loss, 1])
    return float(sums[0] / max(sums[1], 1))


def _has_diverged(line: dict[str, Any]) -> bool:
    """While the loss scale can still come down, an overflow in the gradient only does that."""
    watched = (
        ("loss", "validation_loss") if "loss_scale" in line else ("loss", "validation_loss", "grad_norm")
    )
    return not all(math.isfinite(line.get(name) or 0) for name in watched)


def _report(metrics: Path, line: dict[str, Any]) -> None:
    text = json.dumps({name: x if x is None or math.isfinite(x) else None for name, x in line.items()})
    with metrics.open("a") as file:
        file.write(text + "\n")
    logger.info(text)
