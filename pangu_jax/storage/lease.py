"""One writer at a time where there are no locks: in an object store, or on a file system without `flock`.

Each writer creates the next numbered object, which the store lets only one do, and keeps writing the time
into it. The highest number holds the lease, until it is given up or no longer renewed.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from etils import epath

from input_pipeline.io.errors import UserError
from input_pipeline.io.files import is_remote
from input_pipeline.io.object_store import client_for
from input_pipeline.io.output import write_whole
from input_pipeline.io.storage import make_folder, sizes_in

RENEW_SECONDS, EXPIRY_SECONDS = 10.0, 45.0
GIVEN_UP = b"0"

logger = logging.getLogger(__name__)


class Lease:
    def __init__(self, run: epath.Path) -> None:
        self._run, self._folder = run, run / ".lease"
        self._store = client_for(run) if is_remote(run) else None
        self._number = 0

    @contextmanager
    def held(self) -> Iterator[None]:
        self._number = self._newest()
        if self._number and self._is_renewed():
            raise UserError(f"another process is training in {self._run}")
        self._number += 1
        if not self._create():
            raise UserError(f"another process is training in {self._run}")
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
        if seen == GIVEN_UP:
            return False
        # An old time proves nothing by itself: clocks may differ, or an outage may have just ended.
        left = min(max(float(seen) + EXPIRY_SECONDS - time.time(), 2 * RENEW_SECONDS), EXPIRY_SECONDS)
        logger.info("waiting up to %.0f s to see whether the last trainer has ended", left)
        for _ in range(round(10 * left / RENEW_SECONDS)):  # time spent on retries does not count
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
        content = self._store.cat_file(str(self._file)) if self._store else self._file.read_bytes()
        return content if content.replace(b".", b"", 1).isdigit() else GIVEN_UP

    def _create(self) -> bool:
        stamp = _now()
        try:
            if self._store:
                self._store.pipe_file(str(self._file), stamp, mode="create")
            else:
                make_folder(self._folder)
                with Path(self._file).open("xb") as file:
                    file.write(stamp)
        except FileExistsError:
            return self._read() == stamp  # our own request, repeated because its answer was lost
        return True

    def _write(self, content: bytes) -> None:
        if self._store:
            self._store.pipe_file(str(self._file), content)
        else:
            write_whole(self._file, content)

    @property
    def _file(self) -> epath.Path:
        return self._folder / str(self._number)


def _now() -> bytes:
    return f"{time.time():.6f}".encode()
