"""One tensor of a checkpoint: a Zarr array in a key-value store, with a checksum on each block."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
import orjson
import tensorstore

# Nothing else changes a checkpoint. By default each tensor would fetch the database's manifest again.
ZARR = {"driver": "zarr3", "recheck_cached_data": False, "recheck_cached_metadata": False}


class ZarrTensor:
    """Opened at first use, since a host under a pipeline needs few of a checkpoint's tensors."""

    def __init__(self, store: Any, name: str, reading: Callable[[str], AbstractContextManager]) -> None:
        """`reading(name)` explains TensorStore's errors."""
        self._store, self._name, self._reading = store, name, reading

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def dtype(self) -> np.dtype:
        return self._array.dtype.numpy_dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        with self._reading(self._name):
            return self._array[index].read().result()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[()], dtype)

    def read_into(self, blocks: list[tuple[tuple[slice, ...], np.ndarray]]) -> None:
        """Fills each `(index, array)`. A stored block that several of them overlap is read once."""
        with self._reading(self._name):
            with tensorstore.Batch() as batch:
                copies = [
                    tensorstore.array(block, copy=False, write=True).write(
                        self._array[index].astype(block.dtype), batch=batch
                    )
                    for index, block in blocks
                ]
            for copy in copies:
                copy.result()

    @cached_property
    def _array(self) -> Any:
        spec = ZARR | {"fill_missing_data_reads": False}  # by default a lost block would be read as zeros
        with self._reading(self._name):
            return tensorstore.open(spec, kvstore=self._store / f"{self._name}/", read=True).result()


def create_array(
    store: Any, name: str, shape: tuple[int, ...], block_shape: tuple[int, ...], dtype: Any
) -> Any:
    """Each block is one value in the store, so hosts that write different blocks never meet."""
    metadata = {
        "shape": shape,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": block_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    }
    spec = ZARR | {"metadata": metadata, "store_data_equal_to_fill_value": True}
    # TensorStore's own `create` would ask the store whether the array exists: a request for each tensor.
    array = tensorstore.open(
        spec, kvstore=store / f"{name}/", dtype=dtype, open=True, assume_metadata=True
    ).result()
    store[f"{name}/zarr.json"] = orjson.dumps(array.spec().to_json()["metadata"])
    return array
