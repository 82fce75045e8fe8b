"""The clients for gs:// and s3://, which are made to wait out passing errors.

On their own they give up within a minute. The retry sits under each client's single request, so every call
gains it: ours, `epath`'s and Orbax's.
"""

import asyncio
import functools
import logging
import os
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any

from etils.epath import backend, gpath

from input_pipeline.io.errors import StorageError, UserError
from input_pipeline.io.extras import install_line

RETRY_SECONDS = 300.0
FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS = 0.05, 5.0
OUTAGE_SECONDS = 3.0  # a request that fails for longer is reported, and may be abandoned
REQUESTS_AT_ONCE = 64
_SECONDS_BETWEEN_WARNINGS = 30
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}

logger = logging.getLogger(__name__)
_is_abandoned: ContextVar[Callable[[], bool]] = ContextVar("is_abandoned", default=lambda: False)
_last_warning = -float("inf")


def client_for(url: object) -> Any:
    """The fsspec file system of a gs:// or s3:// path. Call it before `epath` touches the path."""
    scheme = str(url).partition("://")[0]
    if scheme not in _CLIENTS:
        raise UserError(f"{url}: only local, gs:// and s3:// paths can be used")
    if not _set_up(scheme):
        raise UserError(f"{url}: this needs {_CLIENTS[scheme][0]}. Run: {install_line('cloud')}")
    # It is epath's own, so that the two share one cache of listings.
    return backend.fsspec_backend.fs(f"{scheme}://")


@contextmanager
def abandoning_when(condition: Callable[[], bool]) -> Iterator[None]:
    """This thread's requests stop waiting for an outage to end once `condition` holds."""
    token = _is_abandoned.set(condition)
    try:
        yield
    finally:
        _is_abandoned.reset(token)


async def _retried(request: Callable[[], Awaitable[Any]], is_passing: Callable[[Any], bool]) -> Any:
    global _last_warning
    delay, first_failure = FIRST_DELAY_SECONDS, None
    while True:
        try:
            return await request()
        except Exception as error:
            if not is_passing(error):
                raise
            now, cause = time.monotonic(), f"{type(error).__name__}: {error}"
        first_failure = first_failure or now
        failing = now - first_failure
        if failing > RETRY_SECONDS or (failing > OUTAGE_SECONDS and _is_abandoned.get()()):
            raise StorageError(
                f"the object store has been failing for {failing:.0f} s ({cause}); "
                "run the same command again when it is back"
            )
        if failing > OUTAGE_SECONDS and now - _last_warning > _SECONDS_BETWEEN_WARNINGS:
            _last_warning = now
            logger.warning("the object store is failing (%s); retrying for %.0f s", cause, RETRY_SECONDS)
        await asyncio.sleep(delay * random.uniform(0.5, 1))  # so that many hosts do not return together
        delay = min(2 * delay, MAX_DELAY_SECONDS)


def _retry_s3() -> None:
    import botocore.exceptions
    import fsspec.config
    import s3fs.core

    def is_passing(error: Exception) -> bool:
        if isinstance(cause := error.__cause__ or error, botocore.exceptions.ClientError):
            status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
            code = cause.response.get("Error", {}).get("Code")
            return status in _PASSING_STATUSES or code in ("RequestTimeout", "SlowDown", "InternalError")
        lost = (*s3fs.core.S3_RETRYABLE_ERRORS, botocore.exceptions.ConnectionError, ConnectionError)
        return isinstance(error, lost) and not isinstance(error, botocore.exceptions.SSLError)

    def retried(*args: Any, **options: Any) -> Awaitable[Any]:
        return _retried(functools.partial(request, *args, **options | {"retries": 1}), is_passing)

    request, s3fs.core._error_wrapper = s3fs.core._error_wrapper, retried
    settings = fsspec.config.conf.setdefault("s3", {}).setdefault("config_kwargs", {})
    settings.setdefault("retries", {"total_max_attempts": 1})  # botocore's own first wait is up to a second
    settings.setdefault("max_pool_connections", REQUESTS_AT_ONCE)


def _retry_gcs() -> None:
    import google.auth.exceptions
    from gcsfs.core import GCSFileSystem
    from gcsfs.retry import is_retriable

    def is_passing(error: Exception) -> bool:
        if isinstance(error, google.auth.exceptions.RefreshError):  # also raised for revoked credentials
            return error.retryable or isinstance(error.__cause__, google.auth.exceptions.TransportError)
        lost = (google.auth.exceptions.TransportError, ConnectionError, TimeoutError)
        return isinstance(error, lost) or is_retriable(error)

    def retried(*args: Any, **options: Any) -> Awaitable[Any]:
        return _retried(functools.partial(request, *args, **options), is_passing)

    request, GCSFileSystem._request = GCSFileSystem._request.__wrapped__, retried


_CLIENTS = {"gs": ("gcsfs", _retry_gcs), "s3": ("s3fs", _retry_s3)}


@functools.cache
def _set_up(scheme: str) -> bool:
    package, add_retries = _CLIENTS[scheme]
    if find_spec(package) is None:
        return False
    # Where TensorFlow is installed, as on Colab, epath would go through it, and it cannot read s3://.
    os.environ.setdefault("EPATH_USE_TF", "0")
    gpath._is_tf_installed.cache_clear()
    add_retries()
    return True
