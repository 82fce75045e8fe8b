"""The training loop. It skips, validates, saves and reports at the same steps as the JAX one."""

import dataclasses
import json
import logging
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from . import folder
from .checkpointing import resume, save
from .data import Data, dropout_keys
from .errors import RunnerError
from .initial import initial_shard
from .trainer import Trainer

logger = logging.getLogger(__name__)


def train(export: Path, trainer: Trainer, stop_at: int | None, stop: threading.Event) -> None:
    """Trains until the last step, `stop_at`, or `stop` on any rank, and saves the step reached."""
    recipe, cluster = trainer.plan.recipe, trainer.cluster
    data, checkpoints = Data(export, trainer.plan), folder.Checkpoints(export)
    _start_or_resume(trainer, checkpoints)
    saved_step, saved_at, metrics = trainer.progress.step, time.monotonic(), export / folder.METRICS
    if cluster.is_reporter:
        history = metrics.read_text("utf-8-sig", "replace") if metrics.exists() else ""
        folder.write_whole(metrics, folder.metrics_up_to(history, saved_step))
    last_step = recipe.steps if stop_at is None else min(recipe.steps, stop_at)

    with ThreadPoolExecutor(1) as pruner:
        for step in range(saved_step + 1, last_step + 1):
            before = trainer.progress
            line = _train_step(trainer, data, step)
            if step % recipe.eval_every == 0 or step == recipe.steps:
                line["validation_loss"] = _validation_loss(trainer, data)
            diverged, stopped, overdue = cluster.any_of_each(
                cluster.is_reporter and _has_diverged(line),
                stop.is_set(),
                time.monotonic() - saved_at > recipe.checkpoint_minutes * 60,
            )
            if diverged:
                # A gradient that is not finite is never applied, so the state is still the previous step's.
                if trainer.progress.updates == before.updates and before.step > saved_step:
                    trainer.progress, saved_step = before, before.step
                    save(trainer, checkpoints)
                raise RunnerError(
                    f"the loss or its gradient is not finite at step {step}, so the run stays at step "
                    f"{saved_step}. To pass over that batch, add {step} to skip_steps in {folder.PLAN} "
                    "and launch again"
                )
            trainer.progress = dataclasses.replace(
                trainer.progress, step=step, validation_loss=line.get("validation_loss")
            )
            if cluster.is_reporter:
                _report(metrics, line)
            if stopped or overdue or step % recipe.checkpoint_every == 0 or step == last_step:
                save(trainer, checkpoints)
                saved_step, saved_at = step, time.monotonic()
                if cluster.is_reporter:
                    pruner.submit(checkpoints.prune, recipe.keep_checkpoints)
            if stopped:
                break
    logger.info("%s is at step %d of %d", export, trainer.progress.step, recipe.steps)


def _start_or_resume(trainer: Trainer, checkpoints: folder.Checkpoints) -> None:
    if resume(trainer, checkpoints):
        logger.info("resuming from step %d", trainer.progress.step)
    elif trainer.plan.starts_fresh:
        trainer.start(partial(initial_shard, trainer.plan))
    else:
        raise RunnerError(
            f"{checkpoints.export} has lost the checkpoint that it was exported with; copy it again"
        )


def _train_step(trainer: Trainer, data: Data, step: int) -> dict[str, Any]:
    rate = float(data.learning_rates[step - 1])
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
    logger.info(text)
    try:
        with metrics.open("a") as file:
            file.write(text + "\n")
    except OSError as error:
        logger.warning("warning: step %d is missing from %s (%s)", line["step"], metrics, error)
