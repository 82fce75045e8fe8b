"""A tuning run's data: its lessons and what it replays, each with a share of the rows and of the loss."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from input_pipeline.dataset.examples import Example, PackedExamples
from input_pipeline.dataset.rows import Rows
from input_pipeline.dataset.training_data import Part, TrainingData, open_training_data
from input_pipeline.io.errors import UserError
from input_pipeline.io.files import identity
from input_pipeline.tokenizer.tokenizer import Tokenizer
from pangu_jax.columns import aligned
from pangu_jax.config import Config
from pangu_jax.tuning.inputs import Input, open_inputs
from pangu_jax.tuning.lessons import Lesson, pairs_lesson, task_lesson

SIZE_EXPONENT = 0.5  # a lesson a hundred times the size of another gets ten times the rows
SPARSITY_EXPONENT = 0.5  # at 1, every row would have the same share of the loss
Role = Literal["tuned", "earlier task", "text"]

logger = logging.getLogger(__name__)


class Probe(NamedTuple):
    """Rows that show what became of one lesson, or of general text."""

    name: str
    role: Role
    rows: Rows
    plain_rows: Rows  # without a learned prompt, as the untuned model would be asked
    is_held_out: bool
    notes: dict[str, int]


@dataclass(frozen=True)
class TuningData(TrainingData):
    probes: Sequence[Probe]
    tuned_tokens: float  # of the inputs, and of the replay that goes with them
    common_ids: np.ndarray  # of the answers and prompts, for a learned prompt to start from

    @property
    def tokens_a_pass(self) -> float:
        """Small lessons are repeated on purpose, so they do not set the length."""
        return self.tuned_tokens

    def validation_rows(self, seq_len: int, max_rows: int) -> Rows:
        held_out = [probe.rows for probe in self.probes if probe.is_held_out]
        each = max(1, max_rows // len(held_out)) if held_out else 0
        firsts = [[x[:each] for x in rows] for rows in held_out or [self.probes[0].rows]]
        return Rows(*map(np.concatenate, zip(*firsts, strict=True)))

    def describe(self, tokens_to_train: int) -> str:
        rows = [["source", "examples", "tokens", "share", "passes"]]
        for name, tokens, count, share, *_ in self.parts:
            passes = share * tokens_to_train / len(tokens)
            rows.append([name, f"{count:,}", f"{len(tokens):,}", f"{share:.1%}", f"{passes:.2f}"])
        notes = (f"{x.name}: {count:,} {fate}" for x in self.probes for fate, count in x.notes.items())
        return "\n".join([*aligned(rows, names=1), *notes])


def open_tuning_data(config: Config, tokenizer: Tokenizer | None, may_prepare: bool) -> TuningData:
    if tokenizer is None:
        raise UserError("this model has no tokenizer, and tuning is on text; import it with --tokenizer")
    tune, packer = config.tune, _Packer(config, tokenizer)
    inputs = open_inputs(tune.inputs, "--input")
    replayed = open_inputs(tune.replay_from, "--replay", may_be_text=True)
    texts = [each for each in replayed if not each.tasks and not each.pair_files]
    earlier = [each for each in replayed if each not in texts]
    _refuse_repeats([*inputs, *earlier])
    if config.data.validation and "data.validation" in config.overridden and not texts:
        raise UserError("data.validation is the held-out part of replayed text, and --replay names no text")
    text = _open_text(texts, config, tokenizer, may_prepare) if texts else None

    replay_share = tune.replay_share if replayed else 0.0
    earlier_share, text_share = (replay_share * x for x in _shares_of_kinds(earlier, texts))
    marks = {
        mark for each in (*inputs, *earlier) for x in each.tasks for item in x.scored for mark in item.marks
    }
    groups: list[tuple[Role, list[Input], float]] = [
        ("tuned", inputs, 1 - replay_share),
        ("earlier task", earlier, earlier_share),
    ]
    lessons = [
        (role, lesson, share * within)
        for role, group, share in groups
        for lesson, within in _with_shares(group, [_lessons(x, marks, tokenizer, packer.room) for x in group])
    ]
    packed = [packer(lesson.examples) for _, lesson, _ in lessons]
    parts = [
        Part(x.name, rows, len(x.examples), share, rows.content_hash)
        for (_, x, share), rows in zip(lessons, packed, strict=True)
    ]
    # Text is replayed in the very rows that the base saw, so it has the base's places, and no history.
    parts[:0] = (
        [part._replace(share=part.share * text_share, content="") for part in text.parts] if text else []
    )
    parts = [part for part in parts if part.share]
    _even_out_the_loss(parts)

    quota = max(config.train.eval_rows // len(lessons), config.train.batch_size)  # fewer would cost as much
    probes = [packer.probe(role, lesson, quota) for role, lesson, _ in lessons]
    if text:
        rows = text.validation_rows(config.model.seq_len, config.train.eval_rows)
        probes.append(Probe("general text", "text", rows, rows, True, {}))
    tuned_tokens = sum(
        len(rows) for (role, _, _), rows in zip(lessons, packed, strict=True) if role == "tuned"
    )
    ids, counts = np.unique(
        np.concatenate([part for x in lessons[0][1].examples for part in x]), return_counts=True
    )
    return TuningData(
        tokenizer=tokenizer,
        vocab_size=config.model.vocab_size,
        end_id=tokenizer.end_id,
        pad_id=tokenizer.pad_id,
        parts=parts,
        validation=(),
        fingerprint={
            "examples": [
                f"{x.content_hash}={share:.6g}" for (_, _, share), x in zip(lessons, packed, strict=True)
            ],
            "text": text.fingerprint if text else None,
        },
        is_remote=bool(text and text.is_remote),
        probes=probes,
        tuned_tokens=tuned_tokens / (1 - replay_share),
        common_ids=ids[np.argsort(-counts, kind="stable")],
    )


class _Packer:
    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self._seq_len, self._tokenizer = config.model.seq_len, tokenizer
        self._lead = range(config.model.vocab_size, config.model.vocab_size + config.tune.learned_vectors)
        self.room = self._seq_len - len(self._lead)
        if self.room < 2:
            raise UserError(
                f"tune.prompt_length={len(self._lead)} leaves no room in a context of {self._seq_len} tokens"
            )

    def __call__(self, examples: Sequence[Example], with_lead: bool = True) -> PackedExamples:
        special = {"end_id": self._tokenizer.end_id, "pad_id": self._tokenizer.pad_id}
        return PackedExamples(examples, self._seq_len, **special, lead=self._lead if with_lead else ())

    def probe(self, role: Role, lesson: Lesson, rows: int) -> Probe:
        examples = lesson.held_out or lesson.examples
        ends = np.cumsum([len(self._lead) + example.length for example in examples])
        sample = examples[: ends.searchsorted(rows * self._seq_len, "right")]
        with_lead, plain = (self(sample, with_lead).all_rows() for with_lead in (True, False))
        return Probe(lesson.name, role, with_lead, plain, bool(lesson.held_out), dict(lesson.notes))


def _lessons(given: Input, scored_marks: set[str], tokenizer: Tokenizer, room: int) -> list[Lesson]:
    lessons = [task_lesson(items, scored_marks, tokenizer, room) for items in given.tasks if items.train]
    lessons += [pairs_lesson(given, tokenizer, room)] if given.pair_files else []
    for name, _, _, notes in (lesson for lesson in lessons if not lesson.examples):
        fates = "; ".join(f"{count:,} {fate}" for fate, count in notes.items())
        problem = f"{name}: no example is left to tune on ({fates}). One may have {room:,} tokens"
        if not any(lesson.examples for lesson in lessons):
            raise UserError(problem)
        logger.warning("%s", problem)
    return [lesson for lesson in lessons if lesson.examples]


def _shares_of_kinds(*kinds: Sequence[Input]) -> list[float]:
    """By their inputs' weights, or else equal among the kinds that have an input."""
    weights = [sum(each.weight or 0 for each in kind) or float(bool(kind)) for kind in kinds]
    return [weight / (sum(weights) or 1) for weight in weights]


def _with_shares(inputs: Sequence[Input], by_input: Sequence[list[Lesson]]) -> list[tuple[Lesson, float]]:
    """They sum to 1. An input's weight, where it has one, is divided among its lessons."""
    weighted = []
    for given, lessons in zip(inputs, by_input, strict=True):
        sizes = [sum(example.length for example in lesson.examples) ** SIZE_EXPONENT for lesson in lessons]
        scale = given.weight / sum(sizes) if given.weight else 1
        weighted += [(lesson, size * scale) for lesson, size in zip(lessons, sizes, strict=True)]
    total = math.fsum(weight for _, weight in weighted)
    return [(lesson, weight / total) for lesson, weight in weighted]


def _even_out_the_loss(parts: Sequence[Part]) -> None:
    """A row of labels has a few scored tokens, and one of translations or of text has hundreds.

    Unweighted, the short answers would be drowned in the loss however many rows they had. Text counts as 1,
    and one lesson alone keeps the plain mean over its answers.
    """
    for part in parts:
        if isinstance(part.tokens, PackedExamples):
            part.tokens.weight = (len(part.tokens) / part.tokens.scored_tokens) ** SPARSITY_EXPONENT


def _open_text(
    texts: Sequence[Input], config: Config, tokenizer: Tokenizer, may_prepare: bool
) -> TrainingData:
    """The same documents are held out as in pre-training on these sources, so the base has not seen them."""
    return open_training_data(
        ",".join(each.path + (f"={each.weight}" if each.weight else "") for each in texts),
        root=None,
        validation=config.data.validation,
        tokenizer=tokenizer,
        vocab_size=config.model.vocab_size,
        may_prepare=may_prepare,
    )


def _refuse_repeats(inputs: Sequence[Input]) -> None:
    seen: dict[str, str] = {}
    for given in inputs:
        for name in [*(items.task.name for items in given.tasks), *map(identity, given.pair_files)]:
            if name in seen:
                raise UserError(f"{name} is given twice, by {seen[name]} and {given.path}; use PATH=WEIGHT")
            seen[name] = given.path
