"""The thread that steps an engine, and its link to the event loop."""

import asyncio
import logging
import queue
import threading
from dataclasses import dataclass
from typing import NamedTuple

from pangu_jax.inference.engine import Engine
from pangu_jax.inference.request import FinishReason, Token
from pangu_jax.inference.stream import Stream

logger = logging.getLogger(__name__)


class Progress(NamedTuple):
    """What one choice of a request has gained."""

    choice: int
    text: str
    tokens: list[Token]
    finish_reason: FinishReason | None
    prompt_tokens: list[Token]


Inbox = asyncio.Queue[Progress | Exception]


@dataclass
class _Listener:
    inbox: Inbox
    choice: int
    characters: int = 0  # sent so far
    tokens: int = 0

    def catch_up(self, stream: Stream) -> Progress:
        text, tokens = stream.text[self.characters :], stream.tokens[self.tokens :]
        self.characters, self.tokens = len(stream.text), len(stream.tokens)
        return Progress(self.choice, text, tokens, stream.finish_reason, stream.prompt_tokens)


class Worker:
    """Its methods are for the event loop. The engine never waits for a client, however slowly that reads."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.healthy = engine, True
        self.unfinished: set[Stream] = set()  # submitted, and neither finished nor withdrawn
        self._loop = asyncio.get_running_loop()
        self._orders: queue.SimpleQueue[dict[Stream, _Listener | None] | None] = queue.SimpleQueue()
        self._listeners: dict[Stream, _Listener] = {}
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, streams: list[Stream], inbox: Inbox) -> None:
        self.unfinished.update(streams)
        self._orders.put({stream: _Listener(inbox, choice) for choice, stream in enumerate(streams)})

    def withdraw(self, streams: list[Stream]) -> None:
        """Follows every `submit`, whether the streams have finished or their client has gone."""
        self.unfinished.difference_update(streams)
        self._orders.put(dict.fromkeys(streams))

    def close(self) -> None:
        self._orders.put(None)
        self._thread.join()

    def _run(self) -> None:
        has_failed = False
        while self._take_orders(has_failed):
            news: list[tuple[Inbox, Progress | Exception]]
            try:
                advanced = self.engine.step()
                news = [
                    (self._listeners[each].inbox, self._listeners[each].catch_up(each)) for each in advanced
                ]
                ended, has_failed = [each for each in advanced if each.finish_reason], False
                self.healthy |= bool(advanced)
            except Exception as error:
                logger.exception("a step of the model failed")
                ended, has_failed, self.healthy = list(self._listeners), True, False
                news = [(self._listeners[each].inbox, error) for each in ended]
                self.engine.abort(*ended)
            self._loop.call_soon_threadsafe(self._deliver, news, ended)

    def _deliver(self, news: list[tuple[Inbox, Progress | Exception]], ended: list[Stream]) -> None:
        self.unfinished.difference_update(ended)
        for inbox, progress in news:
            inbox.put_nowait(progress)

    def _take_orders(self, must_wait: bool) -> bool:
        """Waits until there is work. False: time to end."""
        while must_wait or not self._orders.empty() or not self.engine.load:
            must_wait = False
            if (order := self._orders.get()) is None:
                return False
            for stream, listener in order.items():
                if listener:
                    self._listeners[stream] = listener
                    self.engine.submit(stream)
                else:
                    del self._listeners[stream]
                    self.engine.abort(stream)
        return True
