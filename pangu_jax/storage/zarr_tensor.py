"""One tensor of a checkpoint: a Zarr array, as Orbax lays it out, with a checksum on each block."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import tensorstore
from etils import epath

from input_pipeline.io.errors import UserError
from input_pipeline.io.files import is_remote

# TensorStore's status codes for bad bytes. An outage or a lack of permission has others.
DAMAGE_CODES = ("DATA_LOSS", "NOT_FOUND", "INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE")


class DamagedError(UserError):
    """The stored bytes are wrong or missing, so reading them again will not help."""


class ZarrTensor:
    """Opened at first use, since a host under a pipeline needs few of a checkpoint's tensors."""

    def __init__(self, path: epath.Path, reading: Callable[[], AbstractContextManager] = nullcontext) -> None:
        self.path, self._reading = path, reading

    @property
    def shape(self) -> tuple[int, ...]:
        return self._store.shape

    @property
    def dtype(self) -> np.dtype:
        return self._store.dtype.numpy_dtype

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        with self._reading(), _explaining(self.path, "read"):
            return self._store[index].read().result()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[()], dtype)

    def write(self, shape: tuple[int, ...], block_shape: tuple[int, ...], blocks: list[Any]) -> None:
        """Writes some `(index, values)` blocks. Other hosts may be writing the rest."""
        metadata = {
            "shape": shape,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": block_shape}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
        }
        with _explaining(self.path, "write"):
            spec = self._spec | {"metadata": metadata, "store_data_equal_to_fill_value": True}
            store = tensorstore.open(spec, create=True, open=True, dtype=blocks[0][1].dtype).result()
            for write in [
                store[at].write(x, can_reference_source_data_indefinitely=True) for at, x in blocks
            ]:
                write.result()

    @cached_property
    def _store(self) -> Any:
        with self._reading(), _explaining(self.path, "read"):
            # By default a lost block would be read as zeros.
            return tensorstore.open(self._spec | {"fill_missing_data_reads": False}, read=True).result()

    @property
    def _spec(self) -> dict[str, Any]:
        return {"driver": "zarr3", "kvstore": _key_value_store(self.path)}


def _key_value_store(path: epath.Path) -> dict[str, Any]:
    if not is_remote(path):
        return {"driver": "file", "path": f"{path}/"}
    scheme, _, rest = str(path).partition("://")
    bucket, _, key = rest.partition("/")
    store = {"driver": "gcs" if scheme == "gs" else scheme, "bucket": bucket, "path": f"{key}/"}
    # The rest of the run folder follows AWS's own variables, and TensorStore does not read them.
    if scheme == "s3" and (
        endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    ):
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION", "us-east-1")
        return store | {"endpoint": endpoint, "aws_region": region}
    return store


@contextmanager
def _explaining(path: epath.Path, action: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        errno = re.search(r"os_error_code='(\d+)'", str(error))
        cause = os.strerror(int(errno[1])) if errno else re.split(r" \[(source|tensorstore)", str(error))[0]
        if action == "read" and str(error).startswith(DAMAGE_CODES) and not errno:
            raise DamagedError(f"{path} is damaged: {cause}") from None
        raise UserError(f"cannot {action} {path}: {cause}") from None
