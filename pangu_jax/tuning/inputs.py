"""What the paths of `--input` and `--replay` hold: tasks, a user's pairs, or pre-training text."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

from input_pipeline.dataset.sources import SYNTHETIC, NamedSource
from input_pipeline.dataset.tfds_format import PREFIX
from input_pipeline.io.errors import UserError
from input_pipeline.io.files import as_path, exists, find_files
from input_pipeline.readers.pairs import holds_pairs
from pangu_jax.evaluation.catalog import ADDED_TASKS, PAPER_TASKS
from pangu_jax.evaluation.item import Item
from pangu_jax.evaluation.splits import tuning_split
from pangu_jax.evaluation.task import Task

logger = logging.getLogger(__name__)


class TaskItems(NamedTuple):
    task: Task
    train: list[Item]
    scored: list[Item]  # by `eval`


class Input(NamedTuple):
    path: str
    weight: float | None
    tasks: list[TaskItems]  # none for pairs and for text


def open_inputs(entries: Sequence[str], flag: str) -> list[Input]:
    """Each entry is `PATH[=WEIGHT]`."""
    inputs = [Input(path, weight, _tasks_at(path)) for path, weight in (_parse(x, flag) for x in entries)]
    if len({each.weight is None for each in inputs}) > 1:
        raise UserError(f"give every {flag} a weight, or none to mix them by size")
    return inputs


def is_text(replayed: Input) -> bool:
    if replayed.tasks:
        return False
    if not _is_path(replayed.path) or NamedSource(replayed.path, replayed.path, None).prepared:
        return True
    return not holds_pairs(find_files(replayed.path)[0])


def _parse(entry: str, flag: str) -> tuple[str, float | None]:
    path, equals, weight = entry.rpartition("=")
    if not equals or "/" in weight or (_is_path(entry) and exists(as_path(entry))):
        return entry, None
    try:
        if 0 < float(weight) < math.inf:
            return path, float(weight)
    except ValueError:
        pass
    raise UserError(f"{flag}={entry} is no file or folder, and '{weight}' is not a weight above 0")


def _is_path(entry: str) -> bool:
    return entry != SYNTHETIC and not entry.startswith(PREFIX)


def _tasks_at(path: str) -> list[TaskItems]:
    if not _is_path(path):
        return []
    if not exists(as_path(path)):
        raise UserError(f"{path}: no such file or folder")
    splits = ((task, tuning_split(task, as_path(path))) for task in (PAPER_TASKS | ADDED_TASKS).values())
    found = [TaskItems(task, *split) for task, split in splits if split]
    if bare := ", ".join(each.task.name for each in found if not each.train):
        problem = f"{path} has no train split of {bare}, and what `eval` scores is never tuned on"
        if not any(each.train for each in found):
            raise UserError(f"{problem}; add {found[0].task.example_files[0]}")
        logger.warning("%s", problem)
    return found
