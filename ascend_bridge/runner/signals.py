"""SIGTERM and Ctrl-C as a request to save and stop."""

import os
import signal
import threading
from collections.abc import Callable

SIGNALS = {signal.SIGTERM, signal.SIGINT}


def stop_on_signal(abort: Callable[[], object] = lambda: None) -> threading.Event:
    """Returns an event that either signal sets. A second Ctrl-C calls `abort`, and exits at once.

    The signals are blocked and read by one thread, since MindSpore and msrun replace any handler with one
    that kills the run. Threads and child processes inherit the block, so call this before importing NumPy.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    stop = threading.Event()

    def listen() -> None:
        interrupts = 0
        while interrupts < 2:
            interrupts += signal.sigwait(SIGNALS) == signal.SIGINT
            stop.set()
        abort()
        os._exit(130)

    threading.Thread(target=listen, daemon=True).start()
    return stop
