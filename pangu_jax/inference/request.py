"""What a caller asks of the engine, and what comes back. Nothing here loads JAX."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from input_pipeline.io.errors import UserError

MAX_LOGPROBS = 20
FinishReason = Literal["stop", "length"]


class SettingError(UserError):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name} {problem}")
        self.name = name


@dataclass(frozen=True, kw_only=True)
class Settings:
    max_tokens: int = 128  # generation also ends where the model's context does
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 or -1 keeps all
    top_p: float = 1.0
    repetition_penalty: float = 1.0  # divides the logits of tokens in the prompt or the answer
    presence_penalty: float = 0.0  # taken once from the logits of tokens in the answer
    frequency_penalty: float = 0.0  # taken for each time that they occur there
    seed: int | None = None  # unset: another answer each time
    stop: str | Sequence[str] = ()  # empty text stops nothing
    ignore_end: bool = False  # go on past the end token
    logprobs: int = 0  # likeliest tokens to report at each position
    score_prompt: bool = False  # report the prompt's own log-probabilities too

    def __post_init__(self) -> None:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        object.__setattr__(self, "stop", tuple(filter(None, stops)))
        for name, holds, rule in (
            ("max_tokens", self.max_tokens >= 0, "0 or more"),
            ("temperature", 0 <= self.temperature <= 100, "from 0 to 100"),
            ("top_k", self.top_k >= -1, "1 or more, or 0 or -1 for all tokens"),
            ("top_p", 0 <= self.top_p <= 1, "from 0 to 1"),
            ("repetition_penalty", 0.01 <= self.repetition_penalty <= 100, "from 0.01 to 100"),
            ("presence_penalty", math.fabs(self.presence_penalty) <= 2, "from -2 to 2"),
            ("frequency_penalty", math.fabs(self.frequency_penalty) <= 2, "from -2 to 2"),
            ("logprobs", 0 <= self.logprobs <= MAX_LOGPROBS, f"from 0 to {MAX_LOGPROBS}"),
        ):
            if not holds:
                raise SettingError(name, f"must be {rule}, not {getattr(self, name)}")


class Token(NamedTuple):
    id: int
    logprob: float  # the model's own, before temperature, penalties and cut-offs
    likeliest: tuple[tuple[int, float], ...] = ()  # ids and log-probabilities


class Completion(NamedTuple):
    """The new tokens only. The end token is left out, and so is a stop string from the text."""

    text: str
    tokens: list[Token]
    finish_reason: FinishReason
    prompt_tokens: list[Token]  # with `score_prompt`, from the second on

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]


class Score(NamedTuple):
    ids: list[int]
    logprobs: list[float]  # for ids[1:]

    @property
    def perplexity(self) -> float | None:
        """None when there is no token to score."""
        return math.exp(min(-math.fsum(self.logprobs) / len(self.logprobs), 700)) if self.logprobs else None
