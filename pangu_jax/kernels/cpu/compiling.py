"""Numba's compilers, with a cache that follows this whole package.

Numba notices a change only in a function's own file, but compiles into it what it calls from other files.
"""

from collections.abc import Callable
from typing import Any

import numba

from pangu_jax.kernels.cpu import BUILD_ID


def compiled(function: Callable[..., Any]) -> Any:
    return numba.njit(cache=True, nogil=True, error_model="numpy")(_versioned(function))


def inlined(function: Callable[..., Any]) -> Any:
    """For a helper of an inner loop, where a call would pass its arrays field by field."""
    return numba.njit(error_model="numpy", forceinline=True)(function)


def c_function(signature: str, function: Callable[..., Any]) -> Any:
    """If the function raises, Numba prints the exception and returns zero."""
    return numba.cfunc(signature, cache=True, error_model="numpy")(_versioned(function))


def _versioned(function: Callable[..., Any]) -> Callable[..., Any]:
    function.__qualname__ += f"_{BUILD_ID}"  # the cache's files are named after it
    return function
