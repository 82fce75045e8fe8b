"""Atomic output: a file or folder appears whole or not at all.

It is written as a hidden local draft, and then renamed or uploaded. An exception or SIGTERM removes the
draft. A draft's name tells which process made it, so the next writer can sweep what a killed one left.
"""

import errno
import hashlib
import json
import os
import re
import secrets
import shutil
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NoReturn

from etils import epath

from input_pipeline.io.errors import UserError
from input_pipeline.io.files import exists, is_remote
from input_pipeline.io.storage import upload

JOURNAL = ".unfinished-output"  # in a folder that is filled file by file: the names that have been put there
ABANDONED_AFTER_SECONDS = 3600  # for a draft from another machine, whose process cannot be looked up
_DRAFT_NAME = re.compile(r"\..*\.([0-9a-f]{8})-(\d{1,9})-[0-9a-f]{8}\.partial")  # its host and process id
_STEM_CHARACTERS = 40  # so that a draft's name fits in 255 bytes
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_drafts: set[Path] = set()
_uploads: dict[Path, "_Transfer"] = {}
_swept: set[Path] = set()
_lock = threading.RLock()  # keeps a draft from being published while another thread removes it


@contextmanager
def whole_file(path: epath.Path) -> Iterator[Path]:
    """A local file to fill, which then replaces `path`. For a place that the command knows to be its own."""
    try:
        with _draft(_local_folder(path.parent), path.name) as draft:
            yield draft
            if is_remote(path):
                upload(draft, path)
            else:
                _sync(draft)
                draft.replace(path)
    except OSError as error:
        raise _cannot_write(path, error) from None


def write_whole(path: epath.Path, data: bytes) -> None:
    with whole_file(path) as draft:
        draft.write_bytes(data)


@contextmanager
def whole_folder(out: epath.Path, manifest: str) -> Iterator[Path]:
    """A local folder to fill, which then becomes `out`. That must be new, empty or an unfinished attempt.

    An object store has no rename, and a folder that exists may be a mount point. Those are filled file by
    file, and the file `manifest`, by which readers know that the folder is whole, arrives last.
    """
    require_unused(out)
    target = out if is_remote(out) else epath.Path(os.path.realpath(out))
    in_place = is_remote(out) or target.exists()
    parent = _local_folder(target if in_place else target.parent)
    parent.mkdir(parents=True, exist_ok=True)
    sweep(parent)
    with _draft(parent, target.name) as draft:
        transfer = _Transfer(draft, target, manifest)
        if is_remote(out):
            _uploads[draft] = transfer
        try:
            draft.mkdir()
            yield draft
            if in_place:
                transfer.finish()
            else:
                _rename_folder(draft, target)
        except BaseException as error:
            transfer.undo()
            if isinstance(error, OSError) and (error.errno in _NO_ROOM or draft.name in str(error.filename)):
                raise _cannot_write(out, error) from None
            raise
        finally:
            _uploads.pop(draft, None)


def send_ahead(draft: Path) -> None:
    """The files so far in a `whole_folder` are finished. If bound for a store, they leave the local disk."""
    if transfer := _uploads.get(draft):
        transfer.send()


def require_unused(out: epath.Path) -> None:
    """Refuses a folder that holds anything but what an interrupted `whole_folder` left."""
    if not exists(out):
        if not is_remote(out) and Path(out).is_symlink():
            raise UserError(f"{out} is a link that leads nowhere; choose a new folder, or remove it first")
        return
    if out.is_dir():
        if not is_remote(out):
            sweep(Path(out))
        names = {child.name for child in out.iterdir()}
        if not names or (JOURNAL in names and names <= {JOURNAL, *_read_journal(out)[1]}):
            return
    raise UserError(f"{out} already exists; choose a new folder, or remove it first")


@contextmanager
def scratch_folder(near: epath.Path | None = None) -> Iterator[Path]:
    """A temporary folder, in the folder `near` if that is local, which is cleared away like any draft."""
    with _draft(_local_folder(near), "scratch") as draft:
        draft.mkdir(mode=0o700)
        yield draft


def sweep(folder: Path) -> None:
    """Removes the drafts in `folder` whose process has ended."""
    _swept.add(folder)
    for draft in folder.glob(".*.partial"):
        with suppress(OSError):  # another user's, or another process is sweeping too
            if (name := _DRAFT_NAME.fullmatch(draft.name)) and _is_abandoned(draft, name[1], int(name[2])):
                _remove(draft)


@contextmanager
def drafts_removed_on_sigterm() -> Iterator[None]:
    """Each draft does this for itself, but only the main thread can: put it around threads that write.

    A program that handles SIGTERM keeps its handler, and its drafts are finished or removed as it stops.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, remove_drafts_and_die)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def remove_drafts_and_die(number: int, _frame: object = None) -> NoReturn:
    """A signal handler. The process ends as the signal would have ended it."""
    with _lock:
        for draft in list(_drafts):
            _remove(draft)
        if threading.current_thread() is threading.main_thread():
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        os._exit(128 + number)  # also for a container's first process, which ignores such signals


class _Transfer:
    """Moves a draft's files into `out`. The journal names each one first, so a rerun knows what is ours."""

    def __init__(self, draft: Path, out: epath.Path, manifest: str) -> None:
        self._draft, self._out, self._manifest = draft, out, manifest
        self._names: set[str] = set()

    def send(self) -> None:
        entries = sorted(self._draft.iterdir(), key=lambda entry: entry.name == self._manifest)
        if not self._names:
            self._clear_earlier_attempt()
        elif not self._is_ours():
            raise UserError(f"another command has begun to write {self._out}")
        self._names |= {entry.name for entry in entries}
        write_whole(self._out / JOURNAL, json.dumps([self._draft.name, sorted(self._names)]).encode())
        for entry in entries:
            if is_remote(self._out):
                for file in _files_of(entry):
                    upload(file, self._out / file.relative_to(self._draft).as_posix())
                _remove(entry)
            else:
                _sync(entry)
                with _lock:
                    entry.rename(self._out / entry.name)

    def finish(self) -> None:
        self.send()
        (self._out / JOURNAL).unlink()

    def undo(self) -> None:
        with suppress(Exception):  # the journal stays if this fails, and the first fault is the one to show
            if self._names and self._is_ours():
                self._delete(self._names)
                (self._out / JOURNAL).unlink()

    def _is_ours(self) -> bool:
        return _read_journal(self._out)[0] == self._draft.name

    def _clear_earlier_attempt(self) -> None:
        present = {child.name for child in self._out.iterdir()} if self._out.exists() else set()
        earlier = _read_journal(self._out)[1] if JOURNAL in present else set()
        if present - earlier - {JOURNAL, self._draft.name}:
            raise _written_meanwhile(self._out)
        self._delete(earlier & present)

    def _delete(self, names: set[str]) -> None:
        for name in sorted(names, key=lambda name: name != self._manifest):
            if (path := self._out / name).is_dir():
                path.rmtree()
            else:
                path.unlink(missing_ok=True)


def _read_journal(out: epath.Path) -> tuple[str, set[str]]:
    """The draft that is being moved into `out`, and the names that it has put there."""
    try:
        draft, names = json.loads((out / JOURNAL).read_bytes())
        return draft, set(names)
    except (FileNotFoundError, ValueError, TypeError):
        return "", set()


def _rename_folder(draft: Path, out: epath.Path) -> None:
    _sync(draft)
    try:
        with _lock:
            draft.rename(out)
    except OSError as error:
        raise _written_meanwhile(out) if out.exists() else error from None


@contextmanager
def _draft(folder: Path, name: str) -> Iterator[Path]:
    if folder not in _swept:  # once, as a folder may hold many thousands of shards
        sweep(folder)
    draft = folder / f".{name[:_STEM_CHARACTERS]}.{_host()}-{os.getpid()}-{secrets.token_hex(4)}.partial"
    with drafts_removed_on_sigterm():
        try:
            with _lock:
                _drafts.add(draft)
            yield draft
        finally:
            _remove(draft)
            _drafts.discard(draft)


def _is_abandoned(draft: Path, host: str, pid: int) -> bool:
    if host != _host():
        changed = max(path.lstat().st_mtime for path in (draft, *draft.rglob("*")))
        return time.time() - changed > ABANDONED_AFTER_SECONDS
    if pid == os.getpid():  # a restarted container numbers its processes alike
        return draft.name not in {own.name for own in list(_drafts)}
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


@cache
def _host() -> str:
    """The same for all processes that share process ids."""
    namespace = Path("/proc/self/ns/pid")
    identity = f"{socket.gethostname()} {namespace.stat().st_ino if namespace.exists() else ''}"
    return hashlib.sha256(identity.encode()).hexdigest()[:8]


def _local_folder(near: epath.Path | None) -> Path:
    return Path(tempfile.gettempdir() if near is None or is_remote(near) else near).absolute()


def _files_of(entry: Path) -> list[Path]:
    return [file for file in entry.rglob("*") if file.is_file()] if entry.is_dir() else [entry]


def _sync(entry: Path) -> None:
    for path in _files_of(entry):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _remove(draft: Path) -> None:
    with suppress(OSError):
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink()


def _written_meanwhile(out: epath.Path) -> UserError:
    return UserError(f"{out} was written by something else meanwhile, and is left as it is")


def _cannot_write(path: epath.Path, error: OSError) -> UserError:
    return UserError(
        f"{path}: cannot be written ({error.strerror or error}). "
        "Nothing is lost: mend that, and run the same command again"
    )


os.register_at_fork(after_in_child=_drafts.clear)  # a child that is terminated must leave its parent's drafts
