"""A task's template, filled for one item."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pangu_jax.evaluation.item import Item

SEPARATOR = "\n"  # ends each few-shot example


class Text(NamedTuple):
    text: str
    ids: np.ndarray


class Candidate(NamedTuple):
    """The template with one answer. Its two parts are encoded separately, so no token spans both."""

    context: Text
    continuation: Text

    @property
    def ids(self) -> np.ndarray:
        return np.concatenate([self.context.ids, self.continuation.ids])


class Prompt(NamedTuple):
    item: Item
    prefix: Text  # the few-shot examples
    shots: int
    candidates: list[Candidate]
    is_cut: bool


def fill(
    template: str, fields: Mapping[str, str], answer: str = "", split_at: str | None = None
) -> list[str]:
    """The text before the slot `split_at`, and the text from there on. Without one, all is in the second."""
    start = template.index(f"{{{split_at}}}") if split_at else 0
    return [part.format_map({**fields, "answer": answer}) for part in (template[:start], template[start:])]
