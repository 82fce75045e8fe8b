"""One model's answers beside other answers to the same items, and whether a difference is more than luck."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from etils import epath

from input_pipeline.io.output import write_whole
from pangu_jax.columns import aligned
from pangu_jax.evaluation.item import Outcome
from pangu_jax.evaluation.majority import majority_answers, near_constant
from pangu_jax.evaluation.metrics import PERPLEXITY, Metric, jackknife_error
from pangu_jax.evaluation.task import Task

PARTS = 100  # groups of items, which the jackknife leaves out in turn

ByTask = Mapping[str, Sequence[Outcome]]


class Gain(NamedTuple):
    score: float  # the rival's
    gain: float
    error: float | None

    @property
    def is_clear(self) -> bool:
        return self.error is not None and self.gain > 2 * self.error


class Line(NamedTuple):
    task: str
    metric: str
    items: int
    score: float
    over: dict[str, Gain]  # by the rival's name, "majority" among them
    near_constant: bool

    def is_starred(self, rival: str) -> bool:
        """Beating a rival says nothing if one fixed answer would have done as well."""
        return self.over[rival].is_clear and self.over["majority"].is_clear


def compare(tasks: Sequence[Task], own: ByTask, rivals: Mapping[str, ByTask]) -> list[Line]:
    """A line for each metric that runs from 0 to 100. A rival need not have answered every task."""
    lines = []
    for task in tasks:
        outcomes = own[task.name]
        theirs = {name: each[task.name] for name, each in rivals.items() if task.name in each}
        theirs["majority"], is_constant = majority_answers(task, outcomes), bool(near_constant(outcomes))
        for metric in task.metrics:
            if metric is not PERPLEXITY and (estimate := metric.measure(outcomes)):
                gains = {name: _gain(metric, outcomes, each) for name, each in theirs.items()}
                lines.append(Line(task.name, metric.name, len(outcomes), estimate.value, gains, is_constant))
    return lines


def format_comparison(lines: Sequence[Line]) -> str:
    rivals = list(dict.fromkeys(name for line in lines for name in line.over))
    rows = [["task", "metric", "items", "model ", *(x for name in rivals for x in (name, "gain ± s.e. "))]]
    for line in lines:
        cells = (cell for name in rivals for cell in _cells(line, name))
        score = f"{line.score:.2f}{'!' if line.near_constant else ' '}"
        rows.append([line.task, line.metric, f"{line.items:,}", score, *cells])
    legend = "* marks a gain of more than two standard errors, over both that rival and the majority."
    return "\n".join([*aligned(rows, names=2), "", legend])


def write_comparison(path: epath.Path, lines: Sequence[Line]) -> None:
    figures: dict[str, dict[str, dict]] = {}
    for line in lines:
        gains = {name: x._asdict() | {"starred": line.is_starred(name)} for name, x in line.over.items()}
        figures.setdefault(line.task, {})[line.metric] = {"score": line.score, "count": line.items, **gains}
    write_whole(path, json.dumps(figures, indent=1).encode())


def _gain(metric: Metric, own: Sequence[Outcome], theirs: Sequence[Outcome]) -> Gain:
    """A paired jackknife, clustered by passage."""
    passages = {passage: n for n, passage in enumerate(dict.fromkeys(each.item.passage for each in own))}
    parts = [passages[each.item.passage] % PARTS for each in own]

    def gain_without(part: int) -> float:
        ours, other = ([x for x, at in zip(side, parts, strict=True) if at != part] for side in (own, theirs))
        return metric.value(ours) - metric.value(other)

    left_out = [gain_without(part) for part in range(min(PARTS, len(passages)))]
    error = jackknife_error(left_out)
    return Gain(metric.value(theirs), gain_without(-1), None if error is None or math.isnan(error) else error)


def _cells(line: Line, rival: str) -> tuple[str, str]:
    if (gain := line.over.get(rival)) is None:
        return "-", "- "
    error = "-" if gain.error is None else f"{gain.error:.2f}"
    return f"{gain.score:.2f}", f"{gain.gain:+.2f} ± {error}{'*' if line.is_starred(rival) else ' '}"
