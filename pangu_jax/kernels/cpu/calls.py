"""Numba kernels as operations of an XLA program, through XLA's foreign function interface.

A kernel is `kernel(frame, task)`: it finds its arrays in XLA's call frame, does one share of the work, and
returns True. One that raises, as for lack of memory, fails the XLA program.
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
from pangu_jax.kernels.cpu.layout import api_function, offset, sizeof

TARGET = "pangu_cpu_kernel"
API_VERSION = 3 << 32  # major 0, minor 3; XLA refuses a handler whose version it cannot serve
METADATA_TYPE = 1  # of the extension with which XLA asks for that version
FRAME_EXTENSION, EXTENSION_TYPE = (
    offset("CallFrame.extension_start"),
    offset("Metadata_Extension.extension_base.type"),
)
EXTENSION_METADATA, METADATA_VERSION = (
    offset("Metadata_Extension.metadata"),
    offset("Metadata.api_version.major_version"),
)
FRAME_OPERANDS, FRAME_RESULTS = offset("CallFrame.args.args"), offset("CallFrame.rets.rets")
BUFFER_DATA, BUFFER_RANK, BUFFER_DIMS = offset("Buffer.data"), offset("Buffer.rank"), offset("Buffer.dims")
# Each struct starts with its own size, which shows whether the header was read rightly.
OWN_SIZES = (offset("CallFrame.args"), sizeof("Args")), (offset("CallFrame.rets"), sizeof("Rets"))
CREATE_ERROR = api_function("Error_Create", "message", "errc")
INTERNAL_ERROR = 13
WRONG_LAYOUT = np.frombuffer(b"XLA's call frame is not laid out as its header says\0", np.uint8)
KERNEL_FAILED = np.frombuffer(b"a CPU kernel failed, perhaps for lack of memory\0", np.uint8)
ON_THE_TEAM = -1

Kernel = Callable[[int, int], bool]
KernelMaker = Callable[[Any], Kernel]
_compiling = threading.Lock()


def launch(make: KernelMaker, dtype: np.dtype, tasks: int, results: Any, *operands: Any) -> Any:
    """Runs `make(dtype.type)` once for each task, on the `team`. Operands are numbered from 1."""
    return _launch(_made(make, dtype), tasks, results, operands, pooled=False)


def launch_pooled(kernel: Kernel, tasks: int, results: Any, *operands: Any) -> Any:
    """The same on XLA's `pool`."""
    return _launch(kernel, tasks, results, operands, pooled=True)


def _launch(kernel: Kernel, tasks: int, results: Any, operands: tuple[Any, ...], pooled: bool) -> Any:
    with _compiling:
        handler = _c_function(_handle, "int64(int64)")
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler.ctypes), platform="cpu")
        pool_worker = (
            team.register(_c_function(pool.join_job, "void(int64)").address) if pooled else ON_THE_TEAM
        )
        header = team.register(_c_function(kernel, "int64(int64, int64)").address), tasks, pool_worker
    return jax.ffi.ffi_call(TARGET, results)(np.array(header, np.int32), *operands)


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
    """Returns an `XLA_FFI_Error`, or null. XLA's first call only asks for the version."""
    extension = memory.read(frame + FRAME_EXTENSION)
    if extension and memory.read(extension + EXTENSION_TYPE) & 0xFFFFFFFF == METADATA_TYPE:
        memory.write(memory.read(extension + EXTENSION_METADATA) + METADATA_VERSION, API_VERSION)
        return 0
    for field, expected in OWN_SIZES:
        if memory.read(frame + field) != expected:
            return _error(frame, WRONG_LAYOUT)
    header = operand(frame, 0, np.int32)
    kernel, tasks = team.registered(np.int64(header[0])), np.int64(header[1])
    if header[2] == ON_THE_TEAM:
        succeeded, error = team.run(kernel, frame, tasks), 0
    else:
        succeeded, error = pool.run(kernel, frame, tasks, team.registered(np.int64(header[2])))
    return error if succeeded else _error(frame, KERNEL_FAILED)


@compiled
def _error(frame: int, message: np.ndarray) -> int:
    return pool.call_api(frame, CREATE_ERROR, (np.int64(message.ctypes.data), INTERNAL_ERROR))


@cache
def _made(make: KernelMaker, dtype: np.dtype) -> Kernel:
    return make(dtype.type)


@cache
def _c_function(function: Callable[..., Any], signature: str) -> Any:
    """The cache also keeps the code alive."""
    return c_function(signature, function)
