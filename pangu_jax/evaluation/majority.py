"""What reading nothing achieves: the majority-class baseline, and signs that a model does just that."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pangu_jax.evaluation.item import Outcome
from pangu_jax.evaluation.task import Task

CANDIDATES = 20  # of the commonest gold answers, each tried as the one answer to everything
NEAR_CONSTANT_SHARE = 0.9
NEAR_CONSTANT_MIN_ITEMS = 10  # fewer answers agree by luck


def majority_answers(task: Task, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The answers of one who knows only the gold answers' frequencies.

    Among choices it takes the one that is most often right. Where answers are written,
    it always gives the one of the commonest that scores best.
    """
    counts = Counter(each.answers[0] for each in outcomes)

    def frequency(choice: str) -> int:
        return counts[choice] if counts[choice] > 1 else 0  # or an item would give its own answer away

    if outcomes[0].offered:
        return [replace(each, prediction=max(each.offered, key=frequency)) for each in outcomes]
    constant = ([replace(x, prediction=text) for x in outcomes] for text, _ in counts.most_common(CANDIDATES))
    return max(constant, key=task.metrics[0].value)


def near_constant(outcomes: Sequence[Outcome]) -> str:
    """Says which answer the model gives to nearly every item, by its text or its position. Else empty."""
    texts = Counter(f'"{each.prediction[:20]}"' for each in outcomes)
    positions = Counter(f"choice {x.offered.index(x.prediction) + 1}" for x in outcomes if x.offered)
    for answer, count in texts.most_common(1) + positions.most_common(1):
        if len(outcomes) >= NEAR_CONSTANT_MIN_ITEMS and count >= NEAR_CONSTANT_SHARE * len(outcomes):
            return f"{count / len(outcomes):.0%} of the answers are {answer}"
    return ""
