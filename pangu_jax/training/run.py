"""Starting or resuming a run: everything between a config and the loop."""

import logging
import math
from contextlib import ExitStack, closing
from typing import NamedTuple

import jax
import numpy as np

from input_pipeline.dataset.training_data import TrainingData
from input_pipeline.io.errors import UserError
from input_pipeline.readers.decoding import PathLike
from pangu_jax.config import Config
from pangu_jax.config.files import checked
from pangu_jax.config.overrides import override
from pangu_jax.kernels.choice import Target
from pangu_jax.model.prompt_vectors import VECTORS
from pangu_jax.model.weights import stored_shapes
from pangu_jax.planning import plan_for
from pangu_jax.runtime import use_compilation_cache
from pangu_jax.storage.checkpoint_writer import CheckpointWriter
from pangu_jax.storage.model_folder import StoredModel, open_model
from pangu_jax.storage.placing import place_weights
from pangu_jax.storage.prompt_file import base_of, open_base
from pangu_jax.storage.run_folder import RunFolder, RunRecord
from pangu_jax.training import preflight, recipe
from pangu_jax.training.loop import run_steps
from pangu_jax.training.monitor import Monitor
from pangu_jax.training.saved_state import from_checkpoint
from pangu_jax.training.step import Trainer, TrainState
from pangu_jax.tuning.mixture import TuningData
from pangu_jax.tuning.report import Report
from partitioning.mesh import build_mesh
from partitioning.plan import Plan

logger = logging.getLogger(__name__)


def train(
    config: Config, workdir: PathLike, *, stop_at: int | None = None, resume_from: int | None = None
) -> int:
    use_compilation_cache()
    run, first_host = RunFolder(workdir), jax.process_index() == 0
    with preflight.on_every_host("read the run and its data"):
        run.check_is_ours()
        record, data, start, initial, plan = _resolve(checked(config), run, resume_from)
        trainer = trainer_for(record.config, plan)
    config, last = record.config, record.config.train.steps or 0
    steps = range(start + 1, min(last, stop_at or last) + 1)
    preflight.check_hosts_agree(
        {
            "data": data.fingerprint,
            "config": (config.model, config.train, config.optimizer),
            "checkpoints": steps,
            "devices": trainer.placement.plan,
        }
    )
    report = Report(run, record, data, trainer) if isinstance(data, TuningData) else None
    if not steps and resume_from is None and (not report or report.step == start):
        logger.info("%s is at step %d of %d already", run.path, start, last)
        return start

    with ExitStack() as stack:
        with preflight.on_every_host("open the run folder"):
            if first_host:
                stack.enter_context(run.claimed())
                for step in run.checkpoints.remove_unfinished():
                    logger.info("removed the checkpoint of step %d, which was not whole", step)
                preflight.check_free_space(run, config, steps)
        preflight.check_shared(run)
        _announce(trainer, data, start)
        with preflight.on_every_host("load the weights"):
            state = _starting_state(trainer, run, start, initial, data)
        if report and not start:
            report.begin(state)
        with preflight.on_every_host("write to the run folder"):
            if first_host:
                _rewind(run, record, start, resume_from)
            monitor = stack.enter_context(closing(Monitor(run, config, start)))
        writer = stack.enter_context(CheckpointWriter(run.checkpoints, config.train.keep_checkpoints))
        reached, state = run_steps(trainer, state, data, steps, monitor, writer) if steps else (start, state)
        if report:
            writer.wait()
            report.finish(reached, state)
    more = "; run the same command to go on" if reached < last else ""
    logger.info("saved step %d of %d in %s%s", reached, last, run.path, more)
    return reached


class _Start(NamedTuple):
    record: RunRecord
    data: TrainingData
    step: int  # that the run starts after
    initial: StoredModel | None  # the model of `train.init_from`, where its weights are needed
    plan: Plan | None  # None: the data changed what it depends on


def _resolve(asked: Config, run: RunFolder, resume_from: int | None) -> _Start:
    stored, initial, base, start = None, None, None, 0
    if run.checkpoints.steps() or resume_from is not None:
        start, stored = run.checkpoints.open(resume_from).step, run.read()
        if stored.frozen_base:  # it may have moved, and is known by its weights
            moved = asked.train.init_from not in (None, stored.config.train.init_from)
            initial, base = open_base(stored.frozen_base, asked.train.init_from if moved else None)
            asked = override(asked, {"train.init_from": stored.config.train.init_from})
        config = recipe.resumed(asked, stored, str(run.path))
    elif asked.train.init_from:
        initial = open_model(asked.train.init_from)
        config = recipe.with_shape_of(initial, asked)
        base = base_of(initial, asked.train.init_from) if config.tune.learned_vectors else None
    elif asked.tune.method:
        raise UserError("this config tunes a model; run `tune --model=DIR --input=PATH` with it")
    else:
        config = asked
    plan = plan_for(config, jax.devices())  # a plan that cannot work is refused before any data is read
    origin = stored or initial
    data = recipe.open_data(
        config, origin.tokenizer if origin else None, may_prepare=jax.process_count() == 1
    )
    if stored:
        recipe.check_same_data(data, stored, str(run.path))
    chosen = recipe.chosen_fields(asked) | (stored.chosen if stored else {})
    settled = recipe.filled_in(config, data)
    record = RunRecord(settled, chosen, data.fingerprint, data.tokenizer, data.end_id, data.pad_id, base)
    return _Start(record, data, start, initial, plan if settled.model == config.model else None)


def trainer_for(config: Config, plan: Plan | None = None) -> Trainer:
    devices = jax.devices()
    plan = plan or plan_for(config, devices)
    return Trainer(config, plan, build_mesh(plan, devices), Target.of(devices[0]))


def _starting_state(
    trainer: Trainer, run: RunFolder, start: int, initial: StoredModel | None, data: TrainingData
) -> TrainState:
    if start:
        try:
            return from_checkpoint(trainer, run.checkpoints.open(start), initial.weights if initial else None)
        except UserError as error:
            if not (older := [step for step in run.checkpoints.steps() if step < start]):
                raise
            raise UserError(
                f"{error}; --resume_from={older[-1]} goes back to the checkpoint before"
            ) from None
    if initial is None:
        return trainer.initial_state()
    tensors = dict(initial.weights)
    if isinstance(data, TuningData) and (length := trainer.config.tune.learned_vectors):
        # Words of the task itself are a far better start than noise.
        tensors[VECTORS] = np.asarray(tensors["word_embedding"])[np.resize(data.common_ids, length)]
    return trainer.initial_state(place_weights(trainer.placement, tensors.__getitem__))


def _rewind(run: RunFolder, record: RunRecord, start: int, resume_from: int | None) -> None:
    """Makes the folder what it was at step `start`."""
    if resume_from is None and max(run.checkpoints.steps(), default=0) != start:
        raise UserError(
            f"another process saved a checkpoint in {run.path} while this one started; run it again"
        )
    if aside := run.checkpoints.set_aside_after(start):
        logger.info("moved the checkpoints after step %d to %s", start, aside)
    run.write(record)


def _announce(trainer: Trainer, data: TrainingData, start: int) -> None:
    config, devices = trainer.config, jax.devices()
    weights = sum(map(math.prod, stored_shapes(config.model).values()))
    step_tokens = config.train.batch_size * config.model.seq_len
    logger.info("%s", data.describe((config.train.steps or 0) * step_tokens))
    logger.info(
        "%s weights; %s steps of %s tokens", f"{weights:,}", f"{config.train.steps:,}", f"{step_tokens:,}"
    )
    if config.tune.learned_vectors:
        logger.info("the weights are frozen, and %d prompt vectors learn", config.tune.learned_vectors)
    attention = trainer.model.kernels.attention.__name__.replace("_", " ")
    logger.info("%d × %s, %s, %s", len(devices), devices[0].device_kind, trainer.dtype, attention)
    logger.info("plan: %s", trainer.placement.plan)
    if start:
        logger.info("resuming from step %d", start)
