"""One writer at a time in an object store, which has no locks.

Each writer creates the next numbered object, which the store lets only one do, and keeps writing the time
into it. The highest number holds the lease, until it is given up or no longer renewed.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import fsspec
from etils import epath

from input_pipeline.io.errors import UserError
from input_pipeline.io.storage import sizes_in

RENEW_SECONDS, EXPIRY_SECONDS = 10.0, 45.0
GIVEN_UP = b"0"

logger = logging.getLogger(__name__)


class Lease:
    def __init__(self, run: epath.Path) -> None:
        self._run, self._folder = run, run / ".lease"
        self._store = fsspec.filesystem(str(run).partition("://")[0])
        self._number = 0

    @contextmanager
    def held(self) -> Iterator[None]:
        self._number = self._newest()
        if self._number and self._is_renewed():
            raise UserError(f"another process is training in {self._run}")
        self._number += 1
        try:
            self._write(_now(), mode="create")
        except FileExistsError:
            raise UserError(f"another process is training in {self._run}") from None
        done = threading.Event()
        renewer = threading.Thread(target=self._renew, args=[done], daemon=True)
        renewer.start()
        try:
            yield
        finally:
            done.set()
            renewer.join()

    def confirm(self) -> None:
        """Call before writing: a process that was suspended or cut off may have been replaced."""
        if self._newest() != self._number:
            raise UserError(f"another process has taken over {self._run}, so this one stops without saving")

    def _is_renewed(self) -> bool:
        seen = self._read()
        left = min(float(seen) + EXPIRY_SECONDS - time.time(), EXPIRY_SECONDS)  # clocks may differ
        if left > 0:
            logger.info("waiting up to %.0f s to see whether the last trainer has ended", left)
        expiry = time.monotonic() + left
        while time.monotonic() < expiry:
            time.sleep(RENEW_SECONDS / 10)
            if (latest := self._read()) != seen:
                return latest != GIVEN_UP
        return False

    def _renew(self, done: threading.Event) -> None:
        ended = False
        while not ended:
            ended = done.wait(RENEW_SECONDS)
            with suppress(Exception):  # whatever the client raises, a missed renewal costs only the lease
                self._write(GIVEN_UP if ended else _now())

    def _newest(self) -> int:
        return max((int(name) for name in sizes_in(self._folder) if name.isdecimal()), default=0)

    def _read(self) -> bytes:
        content = self._store.cat_file(f"{self._folder}/{self._number}")
        return content if content.replace(b".", b"", 1).isdigit() else GIVEN_UP

    def _write(self, content: bytes, mode: str = "overwrite") -> None:
        self._store.pipe_file(f"{self._folder}/{self._number}", content, mode=mode)


def _now() -> bytes:
    return f"{time.time():.6f}".encode()
