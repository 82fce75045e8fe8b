"""Where each step's figures are stored: `metrics.jsonl` and TensorBoard's events."""

import json
import logging
import math
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import google_crc32c
from etils import epath
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from input_pipeline.io.errors import UserError
from input_pipeline.io.files import is_remote
from input_pipeline.io.output import write_whole
from input_pipeline.io.storage import make_folder
from pangu_jax.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)


class MetricsFiles:
    """Exactly one entry a step: opening them drops what came after the checkpoint."""

    def __init__(self, run: RunFolder, resumed_step: int) -> None:
        self._run = run
        lines = run.metrics.read_bytes().splitlines(keepends=True) if run.metrics.exists() else []
        self._lines = GrowingFile(run.metrics, b"".join(x for x in lines if _step_of(x) <= resumed_step))
        make_folder(run.tensorboard)
        restart = _event(step=resumed_step + 1, session_log=SessionLog(status=SessionLog.START))
        name = f"events.out.tfevents.{time.time():.6f}"
        self._events = GrowingFile(run.tensorboard / name, _event(file_version="brain.Event:2") + restart)

    def write(self, line: dict[str, Any]) -> None:
        # JSON has no infinity, which is the gradient norm of a step that overflowed float16.
        finite = {name: x for name, x in line.items() if x is not None and math.isfinite(x)}
        self._lines.append(json.dumps(dict.fromkeys(line) | finite).encode() + b"\n")
        scalars = [Summary.Value(tag=name, simple_value=x) for name, x in finite.items() if name != "step"]
        self._events.append(_event(step=line["step"], summary=Summary(value=scalars)))

    def make_durable(self) -> None:
        """Comes before every save, in the checkpoint writer's thread."""
        self._run.confirm_claim()
        self._lines.make_durable()
        self._events.make_durable()


class GrowingFile:
    """An object in a store cannot be appended to, so it is written whole, and only when it must last.

    A failed write must not cost the run its steps: it warns, and the content goes with the next one.
    """

    def __init__(self, path: epath.Path, start: bytes) -> None:
        self._path, self._held = path, bytearray(start if is_remote(path) else b"")
        self._warned, self._stored_bytes = False, len(start)
        write_whole(path, start)

    def append(self, content: bytes) -> None:
        self._held += content
        if not is_remote(self._path):
            with self._warning_on_failure(), Path(self._path).open("ab", buffering=0) as file:
                while self._held:
                    del self._held[: file.write(self._held)]

    def make_durable(self) -> None:
        with self._warning_on_failure():
            if not is_remote(self._path):
                with Path(self._path).open("ab") as file:
                    os.fsync(file.fileno())
            elif len(content := bytes(self._held)) > self._stored_bytes:
                write_whole(self._path, content)
                self._stored_bytes = len(content)

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UserError) as error:
            if not self._warned:
                logger.warning("cannot write %s for now: %s", self._path, getattr(error, "strerror", error))
            self._warned = True


def _event(**fields: Any) -> bytes:
    """One TFRecord. The usual writers load PyTorch or TensorFlow, and on a full disk their thread dies."""
    content = Event(wall_time=time.time(), **fields).SerializeToString()
    parts = struct.pack("<Q", len(content)), content
    return b"".join(part + struct.pack("<I", _checksum(part)) for part in parts)


def _checksum(content: bytes) -> int:
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32  # TFRecord's mask


def _step_of(line: bytes) -> float:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):  # cut short by a crash
        return math.inf
