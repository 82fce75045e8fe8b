"""Continuous batching over the KV cache's slots, and scoring."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..detokenizer import Detokenizer
from ..errors import RunnerError
from .plan import InferencePlan
from .sampling import Settings, probabilities
from .tokenizer import Tokenizer

if TYPE_CHECKING:
    from .decoder import Decoder


class Request:
    """One prompt and its answer so far. The answer leaves out the end token, and a stop string."""

    def __init__(
        self, prompt: Sequence[int], settings: Settings, plan: InferencePlan, tokenizer: Tokenizer | None
    ) -> None:
        seq_len = plan.model.seq_len
        if not prompt:
            raise RunnerError("the prompt is empty; the model needs at least one token to continue")
        if len(prompt) > seq_len:
            raise RunnerError(
                f"the prompt has {len(prompt):,} tokens, and the model reads at most {seq_len:,}"
            )
        self.ids, self.prompt_length = list(prompt), len(prompt)
        self._settings, self._end_id = settings, plan.end_id
        self._choices = (tokenizer or plan.model).vocab_size  # an embedding may be padded past the tokenizer
        self._max_length = min(len(prompt) + settings.max_tokens, seq_len + 1)  # the last needs no position
        self._random = np.random.default_rng(None if settings.seed is None else settings.seed % 2**64)
        self._text = tokenizer and Detokenizer(tokenizer, prompt, settings.stop)
        self.finish_reason = None if settings.max_tokens else "length"

    @property
    def text(self) -> str:
        """The part of the answer that is certain."""
        return self._text.text if self._text else ""

    def add_token(self, logits_V: np.ndarray) -> None:
        chances = probabilities(logits_V[: self._choices], self.ids, self._settings)
        token = int(self._random.choice(len(chances), p=chances))
        if token != self._end_id:
            self.ids.append(token)
            if self._text:
                self._text.add(token)
        if token == self._end_id or (self._text and self._text.stopped):
            self.finish_reason = "stop"
        elif len(self.ids) == self._max_length:
            self.finish_reason = "length"
        if self.finish_reason and self._text:
            self._text.finish()


def decode_steps(decoder: "Decoder", requests: Iterable[Request]) -> Iterator[None]:
    """Yields after each step, until all requests are finished. A freed slot takes the next at once."""
    waiting = deque(request for request in requests if not request.finish_reason)
    running: dict[int, Request] = {}
    while waiting or running:
        for slot in range(decoder.slots):
            if waiting and slot not in running:
                running[slot] = waiting.popleft()
                decoder.prefill(slot, running[slot].ids)
        sequences = [running[slot].ids if slot in running else [0] for slot in range(decoder.slots)]
        logits = decoder.decode([ids[-1] for ids in sequences], [len(ids) - 1 for ids in sequences])
        for slot, request in running.items():
            request.add_token(logits[slot])
        running = {slot: request for slot, request in running.items() if not request.finish_reason}
        yield


def score(decoder: "Decoder", ids: Sequence[int]) -> list[float]:
    """The log-probabilities of `ids[1:]`. Past the context, each token sees at least half a context."""
    seq_len, logprobs = decoder.model.seq_len, list[float]()
    while (start := len(logprobs) + 1) < len(ids):
        stop = min(max(start + max(seq_len // 2, 1), seq_len + 1), len(ids))
        logprobs += decoder.prefill(0, ids[max(stop - seq_len - 1, 0) : stop])[start - stop :].tolist()
    return logprobs
