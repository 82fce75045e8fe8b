"""Incremental detokenization: text from tokens that arrive one at a time.

Each Ascend export gets a copy of this file, so it imports nothing of ours.
"""

from collections.abc import Sequence
from typing import Protocol

CONTEXT = 4  # tokens: a character takes at most four, and a space may depend on the token before
UNFINISHED = "\ufffd"  # what the tokenizer writes for each byte of half a character


class Tokenizer(Protocol):
    vocab_size: int

    def decode(self, ids: Sequence[int]) -> str: ...


class Detokenizer:
    """`text` only ever grows. It holds back half a character, and what may become a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str] = ()) -> None:
        self.text, self.stopped = "", False
        self._tokenizer, self._stop, self._held = tokenizer, stop, ""
        self._ids = [token for token in prompt[-CONTEXT:] if token < tokenizer.vocab_size]
        self._taken = len(self._whole_characters())

    def add(self, token: int) -> None:
        self._ids.append(token)
        decoded = self._whole_characters()
        self._held += decoded[self._taken :]
        self._taken = max(self._taken, len(decoded))
        if len(self._ids) > 4 * CONTEXT:
            self._ids = self._ids[-2 * CONTEXT :]
            self._taken = len(self._whole_characters())
        found = [place for stop in self._stop if (place := self._held.find(stop)) >= 0]
        self.stopped = bool(found)
        safe = min(found) if found else self._start_of_possible_stop()
        self.text += self._held[:safe]
        self._held = "" if found else self._held[safe:]

    def finish(self) -> None:
        """Half a character at the very end is dropped."""
        self.text += self._held
        self._held = ""

    def _whole_characters(self) -> str:
        text = self._tokenizer.decode(self._ids)
        return text[:-3] + text[-3:].rstrip(UNFINISHED)  # only the last three bytes can still become one

    def _start_of_possible_stop(self) -> int:
        held = self._held
        starts = (n for n in range(len(held)) if any(stop.startswith(held[n:]) for stop in self._stop))
        return next(starts, len(held))
