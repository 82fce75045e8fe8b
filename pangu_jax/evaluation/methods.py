"""The ways to get an answer from a model: choose among candidates, write freely, or write one word."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from input_pipeline.io.errors import UserError
from pangu_jax.evaluation.item import Item, Outcome
from pangu_jax.evaluation.prompts import SEPARATOR, Prompt, fill
from pangu_jax.inference.request import Settings

if TYPE_CHECKING:
    from pangu_jax.inference.api import LanguageModel


class Method:
    needs_choices = False
    scored_from: str | None = None

    def narrow(self, item: Item, seed: int) -> Item:
        """The item as it is asked."""
        return item

    def answer_room(self, seq_len: int) -> int:
        """Tokens to leave free after the prompt."""
        return 0

    def halves(self, template: str, fields: Mapping[str, str], item: Item) -> list[list[str]]:
        """For each candidate, the text that is given and the text that is scored."""
        raise NotImplementedError

    def answer(self, model: "LanguageModel", prompts: Sequence[Prompt], seed: int) -> list[Outcome]:
        raise NotImplementedError


@dataclass(frozen=True)
class Perplexity(Method):
    """Fills the template with each choice, and takes the one with the lowest perplexity."""

    scored_from: str | None = None  # a slot of the template; by default all the item's tokens are scored
    candidates: int | None = None  # the gold choice, and random others up to this many; by default all
    needs_choices = True

    def narrow(self, item: Item, seed: int) -> Item:
        if self.candidates is None:
            return item
        rng, gold = _random_for(item, seed), item.answers[0]
        others = [choice for choice in item.choices if choice != gold]
        choices = [gold, *rng.sample(others, min(self.candidates - 1, len(others)))]
        return replace(item, choices=rng.sample(choices, len(choices)))  # a tie goes to the first

    def halves(self, template: str, fields: Mapping[str, str], item: Item) -> list[list[str]]:
        return [fill(template, fields, choice, self.scored_from) for choice in item.choices]

    def answer(self, model: "LanguageModel", prompts: Sequence[Prompt], seed: int) -> list[Outcome]:
        outcomes = []
        for prompt, scores in zip(prompts, _score(model, prompts, self._closing(model)), strict=True):
            item, merits = prompt.item, [self._merit(each["logprob"], each["tokens"]) for each in scores]
            best = merits.index(max(merits))
            choices = [{"choice": choice, **each} for choice, each in zip(item.choices, scores, strict=True)]
            text = prompt.lead.text + scores[best]["given"] + scores[best]["scored"]
            gold = item.answers[0] if len(item.answers) == 1 else list(item.answers)
            details = {"examples": prompt.lead.text, "choices": choices}
            outcomes.append(Outcome(item, text, item.choices[best], gold, details))
        return outcomes

    def _closing(self, model: "LanguageModel") -> list[int]:
        return []

    def _merit(self, logprob: float, tokens: int) -> float:
        return logprob / tokens if tokens else -math.inf


@dataclass(frozen=True)
class Likeliest(Perplexity):
    """Takes the choice that the model is likeliest to write, and then to end after."""

    scored_from: str | None = "answer"

    def answer_room(self, seq_len: int) -> int:
        return 1

    def _closing(self, model: "LanguageModel") -> list[int]:
        return [] if model.end_id is None else [model.end_id]

    def _merit(self, logprob: float, tokens: int) -> float:
        return logprob


@dataclass(frozen=True)
class Generate(Method):
    """Continues the text before {answer}. The answer ends at `stop`, at the end token or at `max_tokens`."""

    max_tokens: int = 64
    stop: str | Sequence[str] = SEPARATOR
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        self._settings(self.max_tokens, seed=0)  # refuses what the engine would

    def answer_room(self, seq_len: int) -> int:
        return min(self.max_tokens, seq_len // 4)

    def halves(self, template: str, fields: Mapping[str, str], item: Item) -> list[list[str]]:
        return [[fill(template, fields, split_at="answer")[0], ""]]

    def answer(self, model: "LanguageModel", prompts: Sequence[Prompt], seed: int) -> list[Outcome]:
        texts = self._write(model, prompts, [self.max_tokens] * len(prompts), seed)
        return [
            _written(prompt, text and text.strip(), [_folded(model, each) for each in prompt.item.answers])
            for prompt, text in zip(prompts, texts, strict=True)
        ]

    def _write(
        self, model: "LanguageModel", prompts: Sequence[Prompt], lengths: Sequence[int], seed: int
    ) -> list[str | None]:
        """None for a question that is longer than the model can read."""
        streams = {}
        for n, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
            ids = np.concatenate([prompt.lead.ids, prompt.candidates[0].given.ids])
            if len(ids) <= model.config.seq_len:
                settings = self._settings(length, _random_for(prompt.item, seed).getrandbits(63))
                streams[n] = model.new_stream(ids, settings)
        done = dict(zip(streams, model.complete(list(streams.values())), strict=True))
        return [done[n].text if n in done else None for n in range(len(prompts))]

    def _settings(self, max_tokens: int, seed: int) -> Settings:
        return Settings(
            max_tokens=max_tokens,
            stop=self.stop,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            seed=seed,
        )


@dataclass(frozen=True)
class Cloze(Generate):
    """Chinese marks no end of a word, so the answer ends after as many characters as the gold word has."""

    score_gold: bool = field(default=False, kw_only=True)  # also gives the gold word's log-probability

    def answer_room(self, seq_len: int) -> int:
        return 0  # the gold word, which is part of the candidate, holds the place

    def halves(self, template: str, fields: Mapping[str, str], item: Item) -> list[list[str]]:
        return [[fill(template, fields, split_at="answer")[0], item.answers[0]]]

    def answer(self, model: "LanguageModel", prompts: Sequence[Prompt], seed: int) -> list[Outcome]:
        words = [prompt.candidates[0].scored for prompt in prompts]
        texts = self._write(model, prompts, [max(len(word.text), len(word.ids)) for word in words], seed)
        golds = [_folded(model, word.text) for word in words]
        outcomes = [
            _written(prompt, text and text[: len(gold)], gold)
            for prompt, text, gold in zip(prompts, texts, golds, strict=True)
        ]
        if not self.score_gold:
            return outcomes
        return [
            replace(
                outcome, details={**outcome.details, "logprob": word["logprob"], "tokens": word["tokens"]}
            )
            for outcome, (word,) in zip(outcomes, _score(model, prompts), strict=True)
        ]


def require_numbers(logprobs: np.ndarray) -> np.ndarray:
    """NaN would tie all choices, and the first would pass for the model's answer."""
    if np.isnan(logprobs).any():
        raise UserError("a text's score is not a number: the model has diverged, or overflows its dtype")
    return logprobs


def _score(
    model: "LanguageModel", prompts: Sequence[Prompt], closing: Sequence[int] = ()
) -> list[list[dict[str, Any]]]:
    """Every candidate of every prompt in one call, so that the engine finds all that they share."""
    pairs = []
    for prompt in prompts:
        for given, scored in prompt.candidates:
            ids = np.concatenate([prompt.lead.ids, given.ids, scored.ids])
            start = max(len(ids) - len(scored.ids), 1)
            pairs.append((ids[:start], np.append(ids[start:], np.array(closing, np.int32))))
    logprobs = map(require_numbers, model.score_continuations(pairs))
    return [
        [
            {
                "given": given.text,
                "scored": scored.text,
                "logprob": float(each.sum(dtype=float)),
                "tokens": len(each),
            }
            for (given, scored), each in zip(prompt.candidates, logprobs, strict=False)
        ]
        for prompt in prompts
    ]


def _written(prompt: Prompt, text: str | None, gold: str | list[str]) -> Outcome:
    details = {"too_long": True} if text is None else {}
    return Outcome(prompt.item, prompt.lead.text + prompt.candidates[0].given.text, text or "", gold, details)


def _folded(model: "LanguageModel", text: str) -> str:
    """As the model would write it: the released vocabulary has no `，`, for one, and ours lose nothing."""
    assert model.tokenizer
    return model.tokenizer.decode(model.tokenizer.encode(text)) if model.tokenizer.is_released else text


def _random_for(item: Item, seed: int) -> random.Random:
    """An item's draws do not depend on which other items are scored."""
    return random.Random(f"{seed} {item.id}")
