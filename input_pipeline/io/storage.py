"""What stored files need of a disk or an object store, beyond what `epath` offers."""

import fcntl
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

from etils import epath

from input_pipeline.io.errors import StorageError, UserError
from input_pipeline.io.files import PathLike, as_path, is_remote
from input_pipeline.io.object_store import client_for

BUFFER_BYTES = 1 << 18
_BAD_PATH = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)


def cache_folder() -> epath.Path:
    return as_path(os.environ.get("PANGU_CACHE") or "~/.cache/pangu-jax")


def upload(file: Path, path: epath.Path) -> None:
    client_for(path).put_file(str(file), str(path))


def make_folder(path: epath.Path) -> None:
    if not is_remote(path):  # object stores have no folders, and their clients would make a bucket
        path.mkdir(parents=True, exist_ok=True)


def try_lock(file: IO[bytes]) -> Literal["taken", "busy", "unsupported"]:
    """An exclusive lock, until the file is closed. Lustre has no locks when it is mounted `noflock`."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return "busy"
    except OSError:
        return "unsupported"
    return "taken"


def sizes_in(folder: epath.Path) -> dict[str, int]:
    """Each entry's size by name, as it is now, from one listing. A missing folder is empty."""
    try:
        if not is_remote(folder):
            with os.scandir(folder) as entries:
                return {entry.name: entry.stat().st_size for entry in entries if entry.name[0] != "."}
        client_for(folder).invalidate_cache()  # other machines write here too
        return {
            epath.Path(entry["name"]).name: entry["size"]
            for entry in client_for(folder).ls(str(folder), True)
        }
    except FileNotFoundError:
        return {}


def size_and_stamp(path: epath.Path) -> tuple[int, str]:
    """The stamp changes whenever the file does."""
    if is_remote(path):
        info = client_for(path).info(str(path))
        return info["size"], str(info.get("ETag") or info.get("generation"))
    status = Path(path).stat()
    return status.st_size, str(status.st_mtime_ns)


def read_range(path: str, start: int, stop: int) -> bytes:
    if start == stop:
        return b""
    if is_remote(path):
        with _storage_faults(path):
            data = client_for(path).cat_file(path, start=start, end=stop)
    else:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (this runs for every row)
            data = os.pread(file.fileno(), stop - start, start)
    if len(data) != stop - start:
        raise UserError(f"{path}: the file is truncated; prepare the data again")
    return data


def open_file(path: PathLike) -> io.BufferedReader:
    """For reading. A failure of the disk or store is a StorageError, which no parser takes for damage."""
    path = as_path(path)
    with _storage_faults(path, but=(FileNotFoundError,) if is_remote(path) else _BAD_PATH):
        return io.BufferedReader(_GuardedFile(path), BUFFER_BYTES)


class _GuardedFile(io.RawIOBase):
    def __init__(self, path: epath.Path) -> None:
        self._path = path
        self._file: Any = None
        self._file = path.open("rb")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._file.seekable()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        with _storage_faults(self._path):
            return self._file.readinto(buffer)

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()


@contextmanager
def _storage_faults(path: PathLike, but: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    try:
        yield
    except but:
        raise
    except Exception as error:  # each store's client has errors of its own
        raise StorageError(f"{path}: cannot be read ({getattr(error, 'strerror', None) or error})") from None
