"""Signals and errors become a request to stop, which the loop honours once it has saved."""

import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# A closed terminal, and what batch systems send before a time limit. Taken only where they would kill.
FATAL_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
LOOKAHEAD = 2  # the other hosts learn of a request one step late, and that step needs its batch


class StopRequest:
    """Inside the `with` block no signal ends the process, except a second Ctrl-C."""

    def __init__(self) -> None:
        self.is_set = False
        self._interrupted = False
        self._error: Exception | None = None

    def __enter__(self) -> "StopRequest":
        numbers = [*STOP_SIGNALS, *(x for x in FATAL_SIGNALS if signal.getsignal(x) == signal.SIG_DFL)]
        in_main_thread = threading.current_thread() is threading.main_thread()
        self._handlers = {x: signal.signal(x, self._handle) for x in numbers if in_main_thread}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    @contextmanager
    def deferring_errors(self) -> Iterator[None]:
        """An error in the block asks for a stop, and is kept for `raise_deferred`."""
        try:
            yield
        except Exception as error:
            self.is_set, self._error = True, self._error or error

    def raise_deferred(self) -> None:
        if self._error:
            raise self._error

    def looking_ahead(self, batches: Iterator[T]) -> Iterator[T]:
        """The same batches, read early, so that one that cannot be read leaves time to save."""
        ahead: deque[T] = deque()
        with self.deferring_errors():
            for batch in batches:
                ahead.append(batch)
                if len(ahead) > LOOKAHEAD:
                    yield ahead.popleft()
        yield from ahead
        self.raise_deferred()

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self._interrupted:
            raise KeyboardInterrupt
        self._interrupted |= number == signal.SIGINT
        self.is_set = True
