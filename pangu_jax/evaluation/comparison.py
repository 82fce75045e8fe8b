"""One model's answers beside other answers to the same items, and whether a difference is more than luck."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from etils import epath

from input_pipeline.io.output import write_whole
from pangu_jax.columns import aligned
from pangu_jax.evaluation.item import Outcome
from pangu_jax.evaluation.metrics import PERPLEXITY, Metric, jackknife_error
from pangu_jax.evaluation.task import Task

PARTS = 100  # of the items, which the jackknife leaves out in turn
COMMONEST = 20  # answers that are tried as the one answer to everything

ByTask = Mapping[str, Sequence[Outcome]]


class Gain(NamedTuple):
    score: float  # the one that is compared with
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
    over: dict[str, Gain]  # by the rival's name


def compare(tasks: Sequence[Task], own: ByTask, rivals: Mapping[str, ByTask]) -> list[Line]:
    """A line for each metric that runs from 0 to 100. A rival need not have answered every task."""
    lines = []
    for task in tasks:
        outcomes = own[task.name]
        theirs = {name: each[task.name] for name, each in rivals.items() if task.name in each}
        for metric in task.metrics:
            if metric is not PERPLEXITY and (estimate := metric.measure(outcomes)):
                gains = {name: _gain(metric, outcomes, each) for name, each in theirs.items()}
                lines.append(Line(task.name, metric.name, len(outcomes), estimate.value, gains))
    return lines


def majority_answers(task: Task, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """What a model gets by knowing the gold answers' frequencies, and reading nothing.

    Among choices it takes the one that is most often right. Where answers are written,
    it always gives the one of the commonest that scores best.
    """
    counts = Counter(each.answers[0] for each in outcomes)

    def commonest(outcome: Outcome) -> str:
        offered = [each["choice"] for each in outcome.details["choices"]]
        # A choice that only this item has is not known to be right.
        return max(offered, key=lambda choice: counts[choice] * (counts[choice] > 1))

    if "choices" in outcomes[0].details:
        return [replace(each, prediction=commonest(each)) for each in outcomes]
    constant = ([replace(x, prediction=text) for x in outcomes] for text, _ in counts.most_common(COMMONEST))
    return max(constant, key=lambda answers: _value(task.metrics[0], answers) or 0.0)


def format_comparison(lines: Sequence[Line]) -> str:
    rivals = list(dict.fromkeys(name for line in lines for name in line.over))
    rows = [["task", "metric", "items", "model", *(x for name in rivals for x in (name, "gain ± s.e. "))]]
    for line in lines:
        cells = (cell for name in rivals for cell in _cells(line.over.get(name)))
        rows.append([line.task, line.metric, f"{line.items:,}", f"{line.score:.2f}", *cells])
    return "\n".join([*aligned(rows, names=2), "", "* marks a gain of more than two standard errors."])


def write_comparison(path: epath.Path, lines: Sequence[Line]) -> None:
    figures: dict[str, dict[str, dict]] = {}
    for line in lines:
        gains = {name: gain._asdict() for name, gain in line.over.items()}
        figures.setdefault(line.task, {})[line.metric] = {"score": line.score, "count": line.items, **gains}
    write_whole(path, json.dumps(figures, indent=1).encode())


def _gain(metric: Metric, own: Sequence[Outcome], theirs: Sequence[Outcome]) -> Gain:
    """Both sides lose the same items at each turn, and items on one passage go together."""
    passages = {passage: n for n, passage in enumerate(dict.fromkeys(each.item.passage for each in own))}
    parts = [passages[each.item.passage] % PARTS for each in own]

    def gain_without(part: int) -> float:
        ours, other = ([x for x, at in zip(side, parts, strict=True) if at != part] for side in (own, theirs))
        return _value(metric, ours) - _value(metric, other)

    left_out = [gain_without(part) for part in range(min(PARTS, len(passages)))]
    error = jackknife_error(left_out)
    return Gain(
        _value(metric, theirs), gain_without(-1), None if error is None or math.isnan(error) else error
    )


def _value(metric: Metric, outcomes: Sequence[Outcome]) -> float:
    estimate = metric.measure(outcomes) if outcomes else None
    return estimate.value if estimate else math.nan


def _cells(gain: Gain | None) -> tuple[str, str]:
    if gain is None:
        return "-", "- "
    error = "-" if gain.error is None else f"{gain.error:.2f}"
    return f"{gain.score:.2f}", f"{gain.gain:+.2f} ± {error}{'*' if gain.is_clear else ' '}"
