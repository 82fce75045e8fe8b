"""From items to prompts that fit the model: solved examples, a line each, and then the item.

Every item is shown the same examples in the same order, less those that it must not see or has no room for.
So the engine computes them once.
"""

import itertools
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from input_pipeline.tokenizer.tokenizer import Tokenizer
from pangu_jax.evaluation.item import Item

if TYPE_CHECKING:
    from pangu_jax.evaluation.task import Task

SEPARATOR = "\n"
DRAWN = 256  # items that the examples are chosen from, or more where more shots are asked for
MOST_THAT_FIT = 32  # examples that are tried for "as many as fit"
SHORTEST_CUT = 8  # characters


class Text(NamedTuple):
    text: str
    ids: np.ndarray


class Filled(NamedTuple):
    """The template with one candidate. Its halves are encoded apart, so no token spans their join."""

    given: Text
    scored: Text

    @property
    def ids(self) -> np.ndarray:
        return np.concatenate([self.given.ids, self.scored.ids])


class Prompt(NamedTuple):
    item: Item
    lead: Text  # the examples
    shots: int
    candidates: list[Filled]
    is_cut: bool


def fill(
    template: str, fields: Mapping[str, str], answer: str = "", split_at: str | None = None
) -> list[str]:
    """The text before the slot `split_at`, and the text from there on. Without one, all is in the second."""
    start = template.index(f"{{{split_at}}}") if split_at else 0
    return [part.format_map({**fields, "answer": answer}) for part in (template[:start], template[start:])]


class Prompter:
    def __init__(
        self,
        task: "Task",
        pool: Sequence[Item],
        shots: int | None,
        seed: int,
        tokenizer: Tokenizer,
        seq_len: int,
    ) -> None:
        """`shots=None` asks for as many as fit."""
        self._task, self._tokenizer = task, tokenizer
        self._shots = MOST_THAT_FIT if shots is None else shots
        self._room = seq_len - task.method.answer_room(seq_len)
        (self._separator,) = _encode(tokenizer, [SEPARATOR])
        self._examples = self._draw(pool, shots, random.Random(seed)) if self._shots else []

    def __call__(self, item: Item) -> Prompt:
        candidates, is_cut = fitted(self._task, item, self._tokenizer, self._room)
        room = self._room - _longest(candidates)
        allowed = (text for other, text in self._examples if not item.shares_passage(other))
        shown = []
        for text in itertools.islice(allowed, self._shots):
            if len(text.ids) <= room:
                shown.append(text)
                room -= len(text.ids)
        parts = shown if shown or self._has_opening(item, candidates) else [self._separator]
        ids = np.concatenate([np.zeros(0, np.int32), *(part.ids for part in parts)])
        return Prompt(item, Text("".join(part.text for part in parts), ids), len(shown), candidates, is_cut)

    def _draw(self, pool: Sequence[Item], shots: int | None, rng: random.Random) -> list[tuple[Item, Text]]:
        """Those short enough for `shots` of them to fit come first."""
        items: list[Item] = []
        for item in rng.sample(pool, min(len(pool), max(DRAWN, 2 * self._shots))):
            if not any(map(item.shares_passage, items)):
                items.append(item)
        solved = ["".join(fill(self._task.template, item.slots, item.answers[0])) for item in items]
        texts = _encode(self._tokenizer, [text + SEPARATOR for text in solved])
        examples = list(zip(items, texts, strict=True))
        share = self._room // (1 + (shots or 1))
        short = [(item, text) for item, text in examples if len(text.ids) <= share]
        long = [(item, text) for item, text in examples if len(text.ids) > share]
        return _labels_in_turn(short, rng) + sorted(long, key=lambda example: len(example[1].ids))

    def _has_opening(self, item: Item, candidates: list[Filled]) -> bool:
        """Nothing predicts a text's first token, so it must be one that is the same whatever the answer."""
        if all(len(each.given.ids) for each in candidates):
            return True
        before_answer, _ = fill(self._task.template, item.slots, split_at="answer")
        firsts = {int(each.ids[0]) if len(each.ids) > 1 else None for each in candidates}
        return bool(before_answer) and len(firsts) == 1 and None not in firsts


def fitted(task: "Task", item: Item, tokenizer: Tokenizer, room: int) -> tuple[list[Filled], bool]:
    """The item's candidates, and whether it was cut: only the fields that the task names, longest first."""
    fields = item.slots
    length = whole = max((len(fields[name]) for name in task.keep), default=0)
    while True:
        halves = task.method.halves(task.template, fields, item)
        texts = _encode(tokenizer, [text for pair in halves for text in pair])
        candidates = list(map(Filled, texts[::2], texts[1::2]))
        excess = _longest(candidates) - room
        if excess <= 0 or length <= SHORTEST_CUT:
            return candidates, length < whole
        characters_a_token = sum(map(len, halves[0])) / max(len(candidates[0].ids), 1)
        length = max(length - 1 - int(excess * characters_a_token / len(task.keep)), SHORTEST_CUT)
        for name, end in task.keep.items():
            fields[name] = fields[name][:length] if end == "start" else fields[name][-length:]


def _encode(tokenizer: Tokenizer, texts: list[str]) -> list[Text]:
    distinct = list(dict.fromkeys(texts))  # candidates often have the same first half
    ids = dict(zip(distinct, tokenizer.encode_batch(distinct), strict=True))
    return [Text(text, ids[text]) for text in texts]


def _labels_in_turn(examples: list[tuple[Item, Text]], rng: random.Random) -> list[tuple[Item, Text]]:
    """Each label comes once before any comes again, or the examples would teach a bias."""
    by_label = defaultdict(list)
    for item, text in examples:
        by_label[item.answers[0]].append((item, text))
    rounds = ([each for each in turn if each] for turn in itertools.zip_longest(*by_label.values()))
    return [example for turn in rounds for example in rng.sample(turn, len(turn))]


def _longest(candidates: list[Filled]) -> int:
    return max(len(each.given.ids) + len(each.scored.ids) for each in candidates)
