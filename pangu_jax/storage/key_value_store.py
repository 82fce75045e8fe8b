"""A checkpoint's folder as a TensorStore key-value store, on a disk or in an object store.

Orbax makes these itself only for disks and gs://, and with file locks that some cluster file systems lack.
"""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorstore
from etils import epath

from input_pipeline.io.errors import UserError
from input_pipeline.io.files import is_remote

# Passing errors (429, 503, a reset) are retried for about ten minutes.
RETRIES = {"max_retries": 300, "initial_delay": "0.05s", "max_delay": "2s"}
CONTEXT = {
    "s3_request_retries": RETRIES,
    "gcs_request_retries": RETRIES,
    "file_io_locking": {"mode": "none"},  # each database has one writer
}
# Every host reads the index, so it holds a tensor's description inline, but no block of any size.
OCDBT_CONFIG = {"manifest_kind": "single", "max_inline_value_bytes": 512, "max_decoded_node_bytes": 2**24}
INDEX_CACHE_BYTES = 2**28
# How TensorStore tells of bad bytes. An outage or a lack of permission has other status codes.
DAMAGE = re.compile("^(DATA_LOSS|NOT_FOUND|INVALID_ARGUMENT|FAILED_PRECONDITION|OUT_OF_RANGE)|Error decoding")
PREAMBLE = re.compile(r'Error opening "zarr3" driver: |Error reading "[^"]*" in OCDBT database at .*?": ')


class DamagedError(UserError):
    """The stored bytes are wrong or missing, so reading them again will not help."""


def open_files(path: epath.Path) -> Any:
    """Format version 1: a file for each key."""
    return tensorstore.KvStore.open(_driver(path), context=_context()).result()


def open_database(path: epath.Path, data_file_bytes: int = 0) -> Any:
    """Format version 2: an OCDBT database, which packs all its values into a few files."""
    spec = {
        "driver": "ocdbt",
        "base": _driver(path),
        "config": OCDBT_CONFIG,
        "assume_config": True,  # which spares writing an empty manifest first
        "cache_pool": {"total_bytes_limit": INDEX_CACHE_BYTES},
        "target_data_file_size": data_file_bytes,
    }
    return tensorstore.KvStore.open(spec, context=_context()).result()


@contextmanager
def explaining(action: str, what: object) -> Iterator[None]:
    """`action` is "read" or "write"."""
    try:
        yield
    except ValueError as error:
        errno = re.search(r"os_error_code='(\d+)'", str(error))
        message = PREAMBLE.sub("", re.split(r" \[(source|tensorstore)", str(error))[0])
        cause = os.strerror(int(errno[1])) if errno else message
        if action == "read" and DAMAGE.search(str(error)) and not errno:
            raise DamagedError(f"{what} is damaged: {cause}") from None
        raise UserError(f"cannot {action} {what}: {cause}") from None


@functools.cache
def _context() -> Any:
    """One for the process, so that credentials are looked up once and not at each save."""
    # With keys in the environment, AWS's search of the other sources would only log errors.
    keys = {"aws_credentials": {"type": "environment"}} if os.environ.get("AWS_ACCESS_KEY_ID") else {}
    return tensorstore.Context(CONTEXT | keys)


def _driver(path: epath.Path) -> dict[str, Any]:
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
