"""What stored files need of a disk or an object store, beyond what `epath` offers."""

import os
from pathlib import Path
from typing import Any

from etils import epath

from input_pipeline.io.errors import UserError
from input_pipeline.io.files import is_remote


def cache_folder() -> epath.Path:
    return epath.Path(os.environ.get("PANGU_CACHE") or "~/.cache/pangu-jax").expanduser()


def upload(file: Path, path: epath.Path) -> None:
    _store(path).put_file(str(file), str(path))


def make_folder(path: epath.Path) -> None:
    if not is_remote(path):  # object stores have no folders, and their clients would make a bucket
        path.mkdir(parents=True, exist_ok=True)


def sizes_in(folder: epath.Path) -> dict[str, int]:
    """Each entry's size by name, as it is now, from one listing. A missing folder is empty."""
    try:
        if not is_remote(folder):
            with os.scandir(folder) as entries:
                return {entry.name: entry.stat().st_size for entry in entries if entry.name[0] != "."}
        _store(folder).invalidate_cache()  # other machines write here too
        return {
            epath.Path(entry["name"]).name: entry["size"] for entry in _store(folder).ls(str(folder), True)
        }
    except FileNotFoundError:
        return {}


def size_and_stamp(path: epath.Path) -> tuple[int, str]:
    """The stamp changes whenever the file does."""
    if is_remote(path):
        info = _store(path).info(str(path))
        return info["size"], str(info.get("ETag") or info.get("generation"))
    status = Path(path).stat()
    return status.st_size, str(status.st_mtime_ns)


def read_range(path: str, start: int, stop: int) -> bytes:
    if start == stop:
        return b""
    if is_remote(path):
        data = _store(path).cat_file(path, start=start, end=stop)
    else:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (this runs for every row)
            data = os.pread(file.fileno(), stop - start, start)
    if len(data) != stop - start:
        raise UserError(f"{path}: the file is truncated; prepare the data again")
    return data


def _store(path: epath.Path | str) -> Any:
    import fsspec

    return fsspec.filesystem(str(path).partition("://")[0])


def write_whole(path: epath.Path, data: bytes) -> None:
    from input_pipeline.io import output

    output.write_whole(path, data)
