"""Runs each check on every host, and prints its outcome once."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar

import jax

from input_pipeline.io.errors import UserError
from partitioning.hosts import decide_on_first_host

T = TypeVar("T")

logger = logging.getLogger(__name__)


class Report:
    def __init__(self, is_first_host: bool, seconds: int) -> None:
        self.is_first_host, self.seconds = is_first_host, seconds
        self.failures: list[str] = []

    def line(self, verdict: str, name: str, text: str) -> None:
        if self.is_first_host:
            print(f"{verdict:<8}{name:<10}{text}", flush=True)

    @contextmanager
    def check(self, name: str) -> Iterator[None]:
        """The block raises UserError on all hosts or on none; `on_every_host` sees to that."""
        hung = f"did not end within {self.seconds} s: a host or a link hangs, or --timeout is too short"
        deadline = threading.Timer(self.seconds, self._abort, (name, hung))
        deadline.start()
        try:
            yield
        except UserError as error:
            self.line("FAILED", name, str(error))
            self.failures.append(f"{name}: {error}")
        except jax.errors.JaxRuntimeError as error:
            self._abort(name, str(error).partition("\n")[0])
        finally:
            deadline.cancel()

    def stop_if_failed(self) -> None:
        if self.failures:
            raise UserError(f"this job would not work; {'; '.join(self.failures)}")

    def _abort(self, name: str, cause: str) -> NoReturn:
        logger.error("error: this job would not work; %s: %s", name, cause)
        os._exit(1)  # an orderly exit would wait for the other hosts


def silence_gloo() -> None:
    """It prints a line to standard output for each connection between CPUs, which would bury the report."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def on_every_host(check: Callable[[], T]) -> T:
    """If `check` fails on any host, all raise the first such host's error."""

    def raise_first(errors: list[str | None]) -> None:
        if failed := [host for host, error in enumerate(errors) if error]:
            others = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
            where = f"on host {failed[0]}{others}, " if len(errors) > 1 else ""
            raise UserError(f"{where}{errors[failed[0]]}")

    own = None
    try:
        result = check()
    except (UserError, OSError) as error:
        own = str(error) or repr(error)
    decide_on_first_host(own, raise_first)
    return result
