"""Writes checkpoints in the background, through Orbax."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from input_pipeline.io.errors import UserError
from pangu_jax.storage.checkpoints import Checkpoints
from pangu_jax.storage.zarr_tensor import ZarrTensor
from partitioning.stacks import Blocks

WRITER_THREADS = 4
SAVE_SECONDS = 2 * 3600
# Orbax warns at each save that two of its features are off. Both are off on purpose.
EXPECTED_WARNINGS = ("No jax.Array in TypeHandlerRegistry", "Skipping merge of OCDBT")

logger = logging.getLogger(__name__)


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax also logs a failed write with its traceback, though `wait` raises it for us to explain."""
    failure = record.exc_info[1] if record.exc_info else None
    expected = any(warning in str(record.msg) for warning in EXPECTED_WARNINGS)
    return not expected and not isinstance(failure, UserError | OSError)


logging.getLogger("absl").addFilter(_is_news)


class CheckpointWriter:
    """Every host makes the same calls. Leaving the `with` block waits for the last save, unless by Ctrl-C."""

    def __init__(self, checkpoints: Checkpoints, keep: int) -> None:
        self._checkpoints, self._keep = checkpoints, keep
        self._threads = ThreadPoolExecutor(WRITER_THREADS)
        self._saver, self._pruner = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._abandoned = threading.Event()
        handler = _LeafHandler(self._threads, self._abandoned)
        registry = ocp.type_handlers.create_type_handler_registry((_Leaf, handler))
        self._orbax = ocp.AsyncCheckpointer(
            ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True, type_handler_registry=registry),
            async_options=ocp.options.AsyncOptions(SAVE_SECONDS, create_directories_asynchronously=False),
            # A commit file, and no rename, marks the end: that works on disks and object stores alike.
            temporary_path_class=ocp.path.atomicity.CommitFileTemporaryPath,
        )

    def save(self, step: int, tensors: Mapping[str, Any], validation_loss: float | None = None) -> None:
        """A tensor is this host's `Blocks` of it, or anything that `np.asarray` reads in its turn."""
        self.wait()
        leaves = {name: _Leaf(tensor) for name, tensor in tensors.items()}
        notes = {"validation_loss": validation_loss}
        path, arguments = self._checkpoints.path_of(step), ocp.args.PyTreeSave(leaves)
        begin = partial(self._orbax.save, path, arguments, custom_metadata=notes)
        if jax.process_count() > 1:  # its barriers between hosts must keep their place among the steps
            begin()
        self._saving = self._saver.submit(self._finish, begin if jax.process_count() == 1 else None)

    def wait(self) -> None:
        """Until the last save is committed. Pruning goes on in the background."""
        if self._saving:
            self._saving.exception()
            saving, self._saving = self._saving, None
            saving.result()

    def __enter__(self) -> "CheckpointWriter":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with self._pruner, self._threads, closing(self._orbax), self._saver:
            try:
                if kind is not KeyboardInterrupt:
                    self.wait()
            finally:
                self._abandoned.set()

    def _finish(self, begin: Callable[[], None] | None) -> None:
        try:
            if begin:
                begin()
            self._orbax.wait_until_finished()
        except (UserError, OSError):
            if begin:  # the next try needs the room
                with suppress(OSError):
                    self._checkpoints.remove_unfinished()
            raise
        if jax.process_index() == 0:
            self._pruner.submit(self._prune)

    def _prune(self) -> None:
        try:
            self._checkpoints.prune(self._keep)
        except Exception as error:  # whatever the store's client raises, the run must go on
            logger.warning("old checkpoints were not removed, and will be after the next save: %s", error)


class _Leaf:
    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def write(self, target: ZarrTensor) -> None:
        tensor, self._tensor = self._tensor, None  # the host copy goes as soon as it is stored
        if not isinstance(tensor, Blocks):
            values = np.asarray(tensor)
            tensor = Blocks(values.shape, values.shape, [((), values)] if jax.process_index() == 0 else [])
        if tensor.own:
            target.write(*tensor)


class _LeafHandler(ocp.type_handlers.NumpyHandler):
    """Orbax's own handler takes whole device arrays, but ours are stacks, to be stored a layer at a time."""

    def __init__(self, threads: ThreadPoolExecutor, abandoned: threading.Event) -> None:
        super().__init__()
        self._threads, self._abandoned = threads, abandoned

    def _write(self, leaf: _Leaf, target: ZarrTensor) -> None:
        if self._abandoned.is_set():  # not by cancelling the futures: Orbax would commit all the same
            raise UserError(f"{target.path.parent} was not finished")
        leaf.write(target)

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> Sequence[Any]:
        targets = (ZarrTensor(info.parent_dir / info.name) for info in infos)
        return [
            self._threads.submit(self._write, leaf, target)
            for leaf, target in zip(values, targets, strict=True)
        ]

    def memory_size(self, values: Sequence[Any]) -> Sequence[tuple[int, int]]:
        return [(0, 0)] * len(values)  # only for Orbax's statistics
