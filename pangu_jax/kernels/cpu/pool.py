"""Shares the tasks of one kernel call among XLA's own threads.

That suits calls of a millisecond or more, between which XLA needs the cores itself. The offsets are those of
`XLA_FFI_CallFrame` and `XLA_FFI_Api` in jaxlib's `xla/ffi/api/c_api.h`.
"""

from typing import Any

import numpy as np
from numba import types

from pangu_jax.kernels.cpu import memory
from pangu_jax.kernels.cpu.compiling import compiled

FRAME_API, FRAME_CONTEXT = 16, 24
API_SCHEDULE, API_COUNT_THREADS = 136, 144
# A job outlives its call, as a thread may come to it late. The last to leave frees it.
KERNEL, FRAME, TASKS, NEXT, UNFINISHED, HOLDERS, JOB_SIZE = range(0, 56, 8)

_allocate: Any = types.ExternalFunction("malloc", types.int64(types.int64))
_free: Any = types.ExternalFunction("free", types.void(types.int64))
give_way = types.ExternalFunction("sched_yield", types.int32())


@compiled
def run(kernel: int, frame: int, tasks: int, helper: int) -> None:
    """`helper` is the address of `help_out` as a C function."""
    api, context = memory.read(frame + FRAME_API), memory.read(frame + FRAME_CONTEXT)
    job = _allocate(JOB_SIZE)
    memory.write(job + HOLDERS, 1)
    _ask(api + API_COUNT_THREADS, (32, 0, context, job + HOLDERS))
    threads = max(1, min(memory.read(job + HOLDERS), tasks))
    for place, value in enumerate((kernel, frame, tasks, 0, tasks, threads)):
        memory.write(job + 8 * place, value)
    for _ in range(threads - 1):
        _ask(api + API_SCHEDULE, (40, 0, context, helper, job))
    _work(job)
    while memory.read(job + UNFINISHED):
        give_way()
    _leave(job)


def help_out(job: int) -> None:
    _work(job)
    _leave(job)


@compiled
def _work(job: int) -> None:
    task = memory.add(job + NEXT, 1)
    while task < memory.read(job + TASKS):
        memory.call(memory.read(job + KERNEL), memory.read(job + FRAME), task)
        memory.add(job + UNFINISHED, -1)
        task = memory.add(job + NEXT, 1)


@compiled
def _leave(job: int) -> None:
    if memory.add(job + HOLDERS, -1) == 1:
        _free(job)


@compiled
def _ask(function: int, fields: tuple[int, ...]) -> None:
    """Calls XLA with a struct of 64-bit fields, of which the first is its size."""
    struct = _allocate(8 * len(fields))
    for place, value in enumerate(fields):
        memory.write(struct + 8 * place, np.int64(value))
    memory.call(memory.read(function), struct, 0)
    _free(struct)
