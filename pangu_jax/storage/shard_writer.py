"""The values of a checkpoint: each host writes a database of its own, and the first indexes them all."""

import math
import threading
from typing import Any

import jax
import numpy as np
import tensorstore
from etils import epath

from input_pipeline.io.errors import UserError
from pangu_jax.storage.key_value_store import explaining, open_database
from pangu_jax.storage.zarr_tensor import create_array
from partitioning.stacks import Blocks

FILES_AT_ONCE = 16  # over all hosts, since one stream fills neither a disk nor a link
SMALLEST_FILE_BYTES, LARGEST_FILE_BYTES = 2**24, 2**31  # S3 takes at most 5 GB in one request
LAZY_BYTES = 2**28  # of tensors that are read in their turn, this much is in memory at a time


def data_file_bytes(own_bytes: int, hosts: int) -> int:
    """From eight hosts on, each writes two files of values."""
    files = max(2, FILES_AT_ONCE // hosts)
    return min(max(own_bytes // files + 1, SMALLEST_FILE_BYTES), LARGEST_FILE_BYTES)


class ShardWriter:
    """One host's part in one save."""

    def __init__(self, path: epath.Path, abandoned: threading.Event) -> None:
        self._path, self._abandoned = path, abandoned
        self._expected_keys = 0  # from all hosts

    def write(self, tensors: dict[str, Any]) -> None:
        """Empties `tensors`, so that each host copy is freed once it is stored."""
        own_bytes = sum(_stored_bytes(x) for x in tensors.values() if isinstance(x, Blocks))
        size = data_file_bytes(own_bytes or LAZY_BYTES, jax.process_count())
        with explaining("write", self._path):
            database = open_database(self._path_of(jax.process_index()), size)
            while tensors:  # each transaction adds files, so there is one unless memory needs more
                transaction, lazy_bytes = tensorstore.Transaction(atomic=True), 0
                while tensors and lazy_bytes < LAZY_BYTES:
                    name, tensor = tensors.popitem()
                    if not isinstance(tensor, Blocks):
                        tensor = _on_first_host(np.asarray(tensor))
                        lazy_bytes += _stored_bytes(tensor)
                    self._stage(database.with_transaction(transaction), name, tensor)
                self._commit(transaction)

    def merge(self) -> None:
        """On the first host, once all have written. Only their indexes are copied."""
        with explaining("write", self._path):
            whole, transaction = open_database(self._path), tensorstore.Transaction(atomic=True)
            parts = (open_database(self._path_of(x)) for x in range(jax.process_count()))
            for copy in [x.experimental_copy_range_to(whole.with_transaction(transaction)) for x in parts]:
                copy.result()
            self._commit(transaction)
            if (found := len(whole.list().result())) != self._expected_keys:
                raise UserError(
                    f"{self._path}: host 0 sees {found:,} of its {self._expected_keys:,} parts; "
                    "another host's output may say why"
                )

    def _stage(self, database: Any, name: str, tensor: Blocks) -> None:
        grid = (-(-size // block) for size, block in zip(tensor.shape, tensor.block_shape, strict=True))
        self._expected_keys += 1 + math.prod(grid)
        if tensor.own:
            array = create_array(database, name, tensor.shape, tensor.block_shape, tensor.own[0][1].dtype)
            for index, values in tensor.own:
                array[index].write(values, can_reference_source_data_indefinitely=True).result()

    def _commit(self, transaction: Any) -> None:
        done, committed = threading.Event(), transaction.commit_async()
        committed.add_done_callback(lambda _: done.set())
        while not self._abandoned.is_set():
            if done.wait(0.1):
                return committed.result()
        raise UserError(f"{self._path} was not finished")

    def _path_of(self, host: int) -> epath.Path:
        return self._path / f"process_{host}"  # Orbax would merge `ocdbt.process_N`, which fails on s3://


def _on_first_host(values: np.ndarray) -> Blocks:
    block_shape = tuple(max(size, 1) for size in values.shape)
    return Blocks(values.shape, block_shape, [((), values)] if jax.process_index() == 0 else [])


def _stored_bytes(tensor: Blocks) -> int:
    return sum(math.prod(tensor.block_shape) * values.itemsize for _, values in tensor.own)
