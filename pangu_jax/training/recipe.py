"""From the config that was asked for to the one that runs: filled in for a new run, or checked against
the stored one on a resume.
"""

import logging
import math
from typing import Any

from input_pipeline.dataset.training_data import TrainingData, open_training_data
from input_pipeline.io.errors import UserError
from input_pipeline.io.files import as_path
from input_pipeline.tokenizer.tokenizer import Tokenizer
from pangu_jax.config import Config
from pangu_jax.config.overrides import flatten, override
from pangu_jax.storage.model_folder import StoredModel
from pangu_jax.storage.run_folder import RunRecord
from pangu_jax.tuning.mixture import open_tuning_data

MOST_WARMUP_STEPS = 2000
FEWEST_TUNING_STEPS = 30  # a few hundred short examples fill only a row or two
# Chosen afresh at each start, so a resume does not inherit them.
PER_START = ("parallel.", "train.dtype")
# A resume may change these. The data may move, as long as its content stays the same.
FREE = (
    *PER_START,
    "data.",
    "tune.inputs",
    "tune.replay_from",
    "train.steps",
    "train.checkpoint_",
    "train.keep_",
    "train.eval_",
    "train.skip_steps",
)

logger = logging.getLogger(__name__)


def chosen_fields(config: Config) -> dict[str, Any]:
    defaults = flatten(Config())
    return {name: value for name, value in flatten(config).items() if value != defaults[name]}


def with_shape_of(model: StoredModel, config: Config) -> Config:
    shape = {f"model.{name}": value for name, value in flatten(model.config).items() if "dropout" not in name}
    return override(config, shape)


def resumed(asked: Config, record: RunRecord, workdir: str) -> Config:
    """The stored recipe with the changes that a resume allows. A default that has moved changes nothing."""
    stored, chosen = flatten(record.config), chosen_fields(asked) | record.chosen

    def is_change(name: str, value: Any) -> bool:
        # The run may have settled on another value than it was asked for: the tokenizer's size, say.
        as_before = not name.startswith(FREE) and value == record.chosen.get(name)
        return name in chosen and value not in (None, (), stored[name]) and not as_before

    changes = {
        name: x for name, x in flatten(asked).items() if name.startswith(PER_START) or is_change(name, x)
    }
    _refuse(workdir, {name: (stored[name], x) for name, x in changes.items() if not name.startswith(FREE)})
    if "train.steps" in changes:
        logger.info(
            "train.steps goes from %s to %s, and the decay with it", stored["train.steps"], asked.train.steps
        )
    if "train.skip_steps" in changes:
        changes["train.skip_steps"] = sorted({*asked.train.skip_steps, *record.config.train.skip_steps})
    return override(record.config, changes)


def check_same_data(data: TrainingData, record: RunRecord, workdir: str) -> None:
    before = record.data
    _refuse(
        workdir, {f"data.{k}": (before.get(k), x) for k, x in data.fingerprint.items() if x != before.get(k)}
    )


def open_data(config: Config, inherited: Tokenizer | None, may_prepare: bool) -> TrainingData:
    """`inherited` is the tokenizer of the run being resumed, or of `train.init_from`."""
    path = config.data.tokenizer
    # A run has its own copy, so it outlives the file that it was given.
    given = Tokenizer.load(path) if path and (not inherited or as_path(path).exists()) else None
    if given and inherited and given.hash != inherited.hash:
        raise UserError(
            f"data.tokenizer={config.data.tokenizer} is not the one that the weights were trained with"
        )
    if config.tune.method:
        return open_tuning_data(config, inherited, may_prepare)
    return open_training_data(
        config.data.sources,
        root=config.data.root,
        validation=config.data.validation,
        tokenizer=inherited or given,
        vocab_size=config.model.vocab_size,
        may_prepare=may_prepare,
    )


def filled_in(config: Config, data: TrainingData) -> Config:
    """Settles what depends on the data: the vocabulary, the length of the run, and its schedule."""
    train = config.train
    if data.vocab_size != config.model.vocab_size:
        if train.init_from:
            raise UserError(
                f"train.init_from has {config.model.vocab_size:,} ids; the tokenizer has {data.vocab_size:,}"
            )
        logger.info("model.vocab_size is %s, the size of the tokenizer", f"{data.vocab_size:,}")
    tokens, fewest = train.passes * data.tokens_a_pass, FEWEST_TUNING_STEPS if config.tune.method else 1
    steps = train.steps or max(fewest, math.floor(tokens / (train.batch_size * config.model.seq_len)))
    return override(with_schedule(config, steps), {"model.vocab_size": data.vocab_size})


def with_schedule(config: Config, steps: int) -> Config:
    settled = {
        "train.steps": steps,
        "optimizer.warmup_steps": min(steps // 20, MOST_WARMUP_STEPS),
        "optimizer.final_learning_rate": config.optimizer.learning_rate / 10,
    }
    return override(config, {name: x for name, x in settled.items() if flatten(config)[name] is None})


def _refuse(workdir: str, differences: dict[str, tuple[Any, Any]]) -> None:
    if differences:
        lines = "".join(
            f"\n  {name}: {old} in the run, {new} now" for name, (old, new) in differences.items()
        )
        raise UserError(
            f"cannot resume {workdir} with another recipe:{lines}\n"
            f"To go on as it was, pass only --workdir={workdir}. To start a new run, choose another "
            f"--workdir; --config.train.init_from={workdir} starts it from these weights."
        )
