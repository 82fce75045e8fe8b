"""Shares the tasks of one kernel call among the threads of XLA's own pool.

That suits calls of a millisecond or more, between which XLA needs the cores itself.
"""

from typing import Any

import numpy as np

from pangu_jax.kernels.cpu import memory
from pangu_jax.kernels.cpu.compiling import compiled
from pangu_jax.kernels.cpu.layout import api_function, offset

FRAME_API, FRAME_CONTEXT = offset("CallFrame.api"), offset("CallFrame.ctx")
COUNT_THREADS = api_function("ThreadPool_NumThreads", "ctx", "num_threads")
SCHEDULE = api_function("ThreadPool_Schedule", "ctx", "task", "data")
# A job is reference-counted, as a thread may start on it after the call has returned.
KERNEL, FRAME, TASKS, NEXT, UNFINISHED, FAILED, REFERENCES, JOB_SIZE = range(0, 64, 8)


@compiled
def run(kernel: int, frame: int, tasks: int, worker: int) -> tuple[bool, int]:
    """Whether every task succeeded, and any error from XLA. `worker` is `join_job` as a C function."""
    context, job = memory.read(frame + FRAME_CONTEXT), memory.calloc(1, JOB_SIZE)
    error = call_api(frame, COUNT_THREADS, (context, job + REFERENCES))
    threads = max(1, min(memory.read(job + REFERENCES), tasks))
    for place, value in enumerate((kernel, frame, tasks, 0, tasks, 0, threads)):
        memory.write(job + 8 * place, value)
    for _ in range(threads - 1):
        error = error or call_api(frame, SCHEDULE, (context, worker, job))
    _work(job)
    while memory.read(job + UNFINISHED):
        memory.sched_yield()
    succeeded = not memory.read(job + FAILED)
    _release(job)
    return succeeded, error


def join_job(job: int) -> None:
    _work(job)
    _release(job)


@compiled
def call_api(frame: int, function: Any, values: tuple[int, ...]) -> int:
    """Calls one of XLA's `api_function`s, with 64-bit `values` for its fields."""
    entry, size, fields = function
    struct = memory.calloc(1, size)
    memory.write(struct, size)
    for n, value in enumerate(values):
        memory.write(struct + fields[n], np.int64(value))
    error = memory.call(memory.read(memory.read(frame + FRAME_API) + entry), struct, 0)
    memory.free(struct)
    return error


@compiled
def _work(job: int) -> None:
    task = memory.add(job + NEXT, 1)
    while task < memory.read(job + TASKS):
        if not memory.call(memory.read(job + KERNEL), memory.read(job + FRAME), task):
            memory.write(job + FAILED, 1)
        memory.add(job + UNFINISHED, -1)
        task = memory.add(job + NEXT, 1)


@compiled
def _release(job: int) -> None:
    if memory.add(job + REFERENCES, -1) == 1:
        memory.free(job)
