"""One request on its way through the engine."""

from collections.abc import Sequence

import numpy as np

from input_pipeline.tokenizer.tokenizer import Tokenizer
from pangu_jax.inference.request import Completion, FinishReason, Settings, Token
from pangu_jax.inference.text import TextStream


class Stream:
    def __init__(
        self,
        prompt: Sequence[int],
        settings: Settings,
        *,
        seq_len: int,
        tokenizer: Tokenizer | None,
        end_id: int | None,
        sample: int = 0,
        lead: int = 0,
    ) -> None:
        """`sample` tells apart several answers that are drawn under one seed.

        The first `lead` ids of the prompt stand for learned vectors, which the caller never sees.
        """
        self.settings, self.prompt_length, self.lead = settings, len(prompt), lead
        self.tokens: list[Token] = []
        self.prompt_tokens: list[Token] = []
        self.finish_reason: FinishReason | None = None
        self._seed = np.random.SeedSequence(
            None if settings.seed is None else [settings.seed % 2**64, sample]
        )
        self.random = np.random.default_rng(self._seed)
        # The last token is never fed back, so it needs no position and no cell.
        self._limit = min(settings.max_tokens, seq_len + 1 - len(prompt))
        self.cells_needed = len(prompt) + max(self._limit - 1, 0)
        self.cells = np.zeros(0, np.intp)
        self.filled = 0  # tokens whose keys and values are in `cells`
        self._drawn = 0  # tokens, with those that are still on the device
        self._ids = np.concatenate([prompt, np.zeros(self._limit)]).astype(np.int32)
        self._tokenizer = tokenizer
        self._text = tokenizer and TextStream(tokenizer, prompt, settings.stop)
        self._end_id = None if settings.ignore_end else end_id

    @property
    def ids(self) -> np.ndarray:
        """The prompt and the answer so far, with a stand-in for each token that is still on the device."""
        return self._ids[: self.prompt_length + self._drawn]

    @property
    def has_drawn_all(self) -> bool:
        return self._drawn == max(self._limit, 1)

    @property
    def text(self) -> str:
        """The part of the answer that is certain."""
        return self._text.text if self._text else ""

    @property
    def scores_prompt(self) -> bool:
        """Whether the prompt's log-probabilities are still wanted."""
        return self.settings.score_prompt and not self.tokens

    def expect(self, stand_in: int) -> None:
        """A token is being drawn, and `accept` will be given it."""
        self._ids[len(self.ids) :][:1] = stand_in
        self._drawn += 1

    def accept(self, token: Token) -> None:
        if self._limit == 0:
            self._finish("length")
        elif token.id == self._end_id:
            self._finish("stop")
        else:
            self._ids[self.prompt_length + len(self.tokens)] = token.id
            self.tokens.append(token)
            if self._text:
                self._text.add(token.id)
            self._finish_if_done()

    def rewind(self, noise_per_token: int) -> None:
        """Derives all else from `tokens`, at whatever point a step was cut short."""
        if self.finish_reason:
            return
        self._drawn, self.random = len(self.tokens), np.random.default_rng(self._seed)
        self.random.gumbel(size=self._drawn * noise_per_token)
        if self._tokenizer:
            self._text = TextStream(
                self._tokenizer, self._ids[: self.prompt_length].tolist(), self.settings.stop
            )
            for token in self.tokens:
                self._text.add(token.id)
        if self.tokens:
            self._finish_if_done()
        else:
            self.prompt_tokens = []

    def completion(self) -> Completion:
        assert self.finish_reason
        return Completion(self.text, self.tokens, self.finish_reason, self.prompt_tokens)

    def _finish_if_done(self) -> None:
        if self._text and self._text.stopped:
            self._finish("stop")
        elif len(self.tokens) == self._limit:
            self._finish("length")

    def _finish(self, reason: FinishReason) -> None:
        if self._text:
            self._text.finish()
        self.finish_reason = reason  # last: other threads take it to mean that the answer is whole
