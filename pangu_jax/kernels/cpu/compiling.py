"""Numba's compilers, with a cache that follows this package and the function's own.

Numba notices a change only in a function's own file, but compiles into it what it calls from other files.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Any:
    return numba.njit(cache=True, nogil=True, error_model="numpy")(_versioned(function))


def inlined(function: Callable[..., Any]) -> Any:
    """For a helper of an inner loop, where a call would pass its arrays field by field."""
    return numba.njit(error_model="numpy", forceinline=True)(function)


def c_function(signature: str, function: Callable[..., Any]) -> Any:
    return numba.cfunc(signature, cache=True, error_model="numpy")(_versioned(function))


def _versioned(function: Callable[..., Any]) -> Callable[..., Any]:
    folder = Path(function.__code__.co_filename).parent
    function.__qualname__ += f"_{_version(folder)}"  # the cache's files are named after it
    return function


@cache
def _version(folder: Path) -> str:
    sources = sorted({*folder.glob("*.py"), *Path(__file__).parent.glob("*.py")})
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]
