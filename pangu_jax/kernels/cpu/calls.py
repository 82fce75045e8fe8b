"""Numba kernels as operations of an XLA program, through XLA's foreign function interface.

A kernel is `kernel(frame, task)`: it finds its arrays in XLA's call frame and does one share of the work.
The offsets here are those of the structs in jaxlib's `xla/ffi/api/c_api.h`, on a 64-bit machine.
"""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numba
import numpy as np

from pangu_jax.kernels.cpu import memory, pool, team
from pangu_jax.kernels.cpu.compiling import c_function, compiled

TARGET = "pangu_cpu_kernel"
API_VERSION = 3 << 32  # major 0, minor 3; XLA refuses a handler whose version it cannot serve
FRAME_EXTENSION, FRAME_OPERANDS, FRAME_RESULTS = 8, 72, 112
EXTENSION_TYPE, EXTENSION_METADATA, METADATA_VERSION, METADATA_TYPE = 8, 24, 24, 1
BUFFER_DATA, BUFFER_RANK, BUFFER_DIMS = 24, 32, 40
ON_THE_TEAM = -1

Kernel = Callable[[int, int], None]
KernelMaker = Callable[[Any], Kernel]
_compiling = threading.Lock()


def launch(make: KernelMaker, dtype: np.dtype, tasks: int, results: Any, *operands: Any) -> Any:
    """Runs `make(dtype.type)` once for each task, on the `team`. Operands are numbered from 1."""
    with _compiling:
        _register()
        header = _enrol(_made(make, dtype))[0], tasks, ON_THE_TEAM
    return jax.ffi.ffi_call(TARGET, results)(np.array(header, np.int32), *operands)


def launch_pooled(kernel: Kernel, tasks: int, results: Any, *operands: Any) -> Any:
    """The same on XLA's `pool`."""
    with _compiling:
        _register()
        header = _enrol(kernel)[0], tasks, _enrol(pool.help_out, "void(int64)")[0]
    call = jax.ffi.ffi_call(TARGET, results)
    return call(np.array(header, np.int32), *operands)


@compiled
def operand(frame: int, number: int, dtype: Any) -> np.ndarray:
    """Flat."""
    return _array(_buffer(frame + FRAME_OPERANDS, number), dtype)


@compiled
def result(frame: int, number: int, dtype: Any) -> np.ndarray:
    return _array(_buffer(frame + FRAME_RESULTS, number), dtype)


@compiled
def size(frame: int, number: int, axis: int) -> int:
    """Of one axis of an operand."""
    return memory.read(memory.read(_buffer(frame + FRAME_OPERANDS, number) + BUFFER_DIMS) + 8 * axis)


@compiled
def _buffer(field: int, number: int) -> int:
    return memory.read(memory.read(field) + 8 * number)


@compiled
def _array(buffer: int, dtype: Any) -> np.ndarray:
    length, dims = 1, memory.read(buffer + BUFFER_DIMS)
    for axis in range(memory.read(buffer + BUFFER_RANK)):
        length *= memory.read(dims + 8 * axis)
    return numba.carray(memory.pointer(memory.read(buffer + BUFFER_DATA)), length, dtype)


def _handle(frame: int) -> int:
    """Returns no error. XLA's first call only asks for the version."""
    extension = memory.read(frame + FRAME_EXTENSION)
    if extension and memory.read(extension + EXTENSION_TYPE) & 0xFFFFFFFF == METADATA_TYPE:
        memory.write(memory.read(extension + EXTENSION_METADATA) + METADATA_VERSION, API_VERSION)
    else:
        number, tasks, helper = operand(frame, 0, np.int32)
        kernel = team.enrolled(np.int64(number))
        if helper == ON_THE_TEAM:
            team.run(kernel, frame, np.int64(tasks))
        else:
            pool.run(kernel, frame, np.int64(tasks), team.enrolled(np.int64(helper)))
    return 0


@cache
def _register() -> Any:
    handler = c_function("int64(int64)", _handle)
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler.ctypes), platform="cpu")
    return handler


@cache
def _made(make: KernelMaker, dtype: np.dtype) -> Kernel:
    return make(dtype.type)


@cache
def _enrol(function: Callable[..., None], signature: str = "void(int64, int64)") -> tuple[int, Any]:
    """The cache also keeps the code alive."""
    code = c_function(signature, function)
    return team.enrol(code.address), code
