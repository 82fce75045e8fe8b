"""A small model under the run's own plan and number type must follow JAX, before the real one may start."""

import dataclasses
import json
import logging
import shutil
from pathlib import Path

import mindspore as ms
import numpy as np

from . import folder
from .checkpointing import resume, save
from .data import dropout_keys, read_rows
from .errors import RunnerError
from .rows import Rows
from .trainer import Result, Trainer

logger = logging.getLogger(__name__)


def self_check(place: Path, trainer: Trainer) -> None:
    """Between steps the state goes through a checkpoint, which also shows that all hosts share the folder."""
    expected = json.loads((place / folder.CHECK_EXPECTED).read_text())
    rows, checkpoints = read_rows(place / folder.CHECK_ROWS), folder.Checkpoints(place / "scratch")
    if trainer.cluster.is_reporter:
        shutil.rmtree(checkpoints.export, ignore_errors=True)
    with np.load(place / folder.CHECK_WEIGHTS) as weights:
        trainer.start(lambda name, _, region: weights[name][region])
    faults = []
    for step, jax in enumerate(expected["steps"], 1):
        result = _first_finite_update(trainer, rows, expected["learning_rate"])
        for name, tolerance in expected["tolerances"].items():
            line = f"step {step}: {name} is {getattr(result, name):.6g}, and {jax[name]:.6g} in JAX"
            logger.info(line)
            if not abs(getattr(result, name) - jax[name]) <= tolerance * jax[name]:
                faults.append(f"{line} (more than {tolerance:.2%} apart)")
        trainer.progress = dataclasses.replace(trainer.progress, step=step)
        save(trainer, checkpoints)
        resume(trainer, checkpoints)
        if trainer.progress.step != step:
            faults.append(f"the checkpoint of step {step} could not be read back")
    faults += _dropout_faults(trainer, rows)
    if trainer.cluster.any(trainer.cluster.is_reporter and bool(faults)):
        raise RunnerError(
            f"self-check failed: {faults[0] if trainer.cluster.is_reporter else 'see the last rank'}"
        )
    if trainer.cluster.is_reporter:
        shutil.rmtree(checkpoints.export)
    logger.info("self-check passed")


def _first_finite_update(trainer: Trainer, rows: Rows, learning_rate: float) -> Result:
    """In float16, the loss scale may first have to come down."""
    while True:
        scale = trainer.progress.loss_scale
        result = trainer.update(rows, None, learning_rate)
        if trainer.progress.loss_scale >= scale:
            return result


def _dropout_faults(trainer: Trainer, rows: Rows) -> list[str]:
    """Our masks need products of 32-bit integers to wrap round, and the chip not to call that an overflow."""
    if not (trainer.plan.recipe.dropout or trainer.plan.recipe.attention_dropout):
        return []
    keys, others = dropout_keys(trainer.plan, 1), dropout_keys(trainer.plan, 2)
    wraps = np.array_equal(ms.ops.Mul()(ms.Tensor(keys), ms.Tensor(others)).asnumpy(), keys * others)
    trainer.progress = dataclasses.replace(trainer.progress, loss_scale=1.0)
    if trainer.run(rows, keys).is_finite and wraps:
        return []
    return [
        "integers do not wrap round on this chip; export with model.dropout=0 and model.attention_dropout=0"
    ]
