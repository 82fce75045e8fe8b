"""Worker processes that never outlive the command."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager

from input_pipeline.io.errors import UserError
from input_pipeline.io.output import remove_drafts_and_die


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def process_pool(size: int) -> Iterator[ProcessPoolExecutor]:
    """For work that can be cut off at any moment. After a fault, tasks that have not begun are dropped."""
    pool = ProcessPoolExecutor(size, multiprocessing.get_context("spawn"), _end_with_parent)
    try:
        yield pool
    except BrokenProcessPool:
        raise UserError("a worker was killed, perhaps for memory; run the command again to go on") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _end_with_parent() -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            remove_drafts_and_die(signal.SIGTERM)

    for number in (signal.SIGINT, signal.SIGTERM):  # Ctrl-C ends it without a traceback
        signal.signal(number, remove_drafts_and_die)
    threading.Thread(target=watch, daemon=True).start()
