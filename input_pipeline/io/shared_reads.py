"""Reads that every host of a run would repeat. The first host makes them, and hands the results on.

The results travel as a numbered log, through whatever channel the caller has between its hosts.
"""

import io
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

Read = Callable[[], np.ndarray]
_Reader = Callable[[str, Read], np.ndarray]
_END = b"\0"

_reader: ContextVar[_Reader] = ContextVar("reader", default=lambda _, read: read())


def read_once(key: str, read: Read) -> np.ndarray:
    """What `read` gives. `key` names all that the result depends on. Hosts must ask in the same order."""
    return _reader.get()(key, read)


@contextmanager
def publishing(put: Callable[[int, bytes], object]) -> Iterator[None]:
    """For the first host. It ends the log even if it fails, so that no other host is left waiting."""
    numbers = itertools.count()

    def read_and_publish(key: str, read: Read) -> np.ndarray:
        entry = io.BytesIO()
        entry.write(_label(key))
        np.save(entry, result := read())
        put(next(numbers), entry.getvalue())
        return result

    try:
        with _reading_through(read_and_publish):
            yield
    finally:
        put(next(numbers), _END)


@contextmanager
def following(get: Callable[[int], bytes]) -> Iterator[None]:
    """For the other hosts. One that asks for something else than the first did goes on to read for itself."""
    numbers, is_in_step = itertools.count(), True

    def receive(key: str, read: Read) -> np.ndarray:
        nonlocal is_in_step
        entry = get(next(numbers)) if is_in_step else _END
        is_in_step = entry.startswith(_label(key))
        return np.load(io.BytesIO(entry.removeprefix(_label(key)))) if is_in_step else read()

    with _reading_through(receive):
        yield


@contextmanager
def _reading_through(reader: _Reader) -> Iterator[None]:
    token = _reader.set(reader)
    try:
        yield
    finally:
        _reader.reset(token)


def _label(key: str) -> bytes:
    return ascii(key).encode() + b"\n"
