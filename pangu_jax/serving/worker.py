"""The thread that steps an engine, and its link to the event loop."""

import asyncio
import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pangu_jax.inference.engine import Engine
from pangu_jax.inference.request import FinishReason, Token
from pangu_jax.inference.request_state import Request

logger = logging.getLogger(__name__)


class Progress(NamedTuple):
    """What one choice has gained since its last `Progress`."""

    choice: int
    text: str
    tokens: list[Token]
    finish_reason: FinishReason | None
    prompt_tokens: list[Token]


OutputQueue = asyncio.Queue[Progress | Exception]


@dataclass
class _Listener:
    outputs: OutputQueue
    choice: int
    characters: int = 0  # sent so far
    tokens: int = 0

    def catch_up(self, request: Request) -> Progress:
        text, tokens = request.text[self.characters :], request.tokens[self.tokens :]
        self.characters, self.tokens = len(request.text), len(request.tokens)
        return Progress(self.choice, text, tokens, request.finish_reason, request.prompt_tokens)


class Worker:
    """Its methods are for the event loop. The engine never waits for a client, however slowly that reads."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.healthy = engine, True
        self.unfinished: dict[Request, _Listener] = {}
        self._loop = asyncio.get_running_loop()
        self._has_work, self._is_closing = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, requests: list[Request], outputs: OutputQueue) -> None:
        self.unfinished |= {request: _Listener(outputs, choice) for choice, request in enumerate(requests)}
        self.engine.submit(*requests)
        self._has_work.set()

    def withdraw(self, requests: list[Request]) -> None:
        """Follows every `submit`, whether the requests have finished or their client has gone."""
        for request in requests:
            self.unfinished.pop(request, None)
        self.engine.abort(*requests)
        self._has_work.set()

    def close(self) -> None:
        self._is_closing = True
        self._has_work.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._is_closing and self._has_work.wait():
            self._has_work.clear()
            try:
                while self.engine.load and not self._is_closing:
                    self._step()
            except Exception as error:
                logger.exception("a step of the model failed")
                self.healthy, failed = False, self.unfinished.copy()
                self.engine.abort(*failed)
                self._loop.call_soon_threadsafe(_deliver, [(each.outputs, error) for each in failed.values()])

    def _step(self) -> None:
        updates = []
        for request in self.engine.step():
            self.healthy = True
            if listener := self.unfinished.get(request):
                updates.append((listener.outputs, listener.catch_up(request)))
            if request.finish_reason:
                self.unfinished.pop(request, None)
        self._loop.call_soon_threadsafe(_deliver, updates)


def _deliver(updates: Sequence[tuple[OutputQueue, Progress | Exception]]) -> None:
    for outputs, progress in updates:
        outputs.put_nowait(progress)
