"""A pool of spinning threads with work stealing, for the short kernel calls of decoding.

A step makes hundreds of calls of some tens of microseconds, which is what waking a thread takes. So workers
are woken once a step and then poll shared memory. Each member has a queue of neighbouring tasks and steals
from the others' when its own is empty, so a call never waits for a worker that is asleep or has no core.
"""

import atexit
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread

import numpy as np
from llvmlite import binding

from input_pipeline.io.workers import usable_cores
from pangu_jax.kernels.cpu import memory
from pangu_jax.kernels.cpu.compiling import compiled

MAX_MEMBERS = 32
SPINS_TO_YIELD = 50_000  # polls in vain before a thread offers its core to others: some 50 µs
SPINS_TO_SLEEP = 60 * SPINS_TO_YIELD
IDLE_SECONDS = 5  # asleep, before a worker ends

# Byte offsets in the shared memory. What threads write to has a cache line to itself.
LINE = 128
MEMBERS, CLOSING = 0, 8
KERNEL, ARGUMENT = LINE, LINE + 8
CALLERS, UNFINISHED, FAILED, QUEUES = 2 * LINE, 3 * LINE, 3 * LINE + 8, 4 * LINE
KERNELS = QUEUES + MAX_MEMBERS * LINE  # a table of addresses
_shared = np.zeros(KERNELS // 8 + 64, np.int64)
binding.add_symbol("pangu_team_shared", _shared.ctypes.data)
shared_address = memory.symbol_address("pangu_team_shared")
# Unlike an Event, a SimpleQueue holds no lock that Ctrl-C could leave taken.
_wakeups = [SimpleQueue[None]() for _ in range(min(usable_cores(), MAX_MEMBERS) - 1)]
_workers: dict[int, Thread] = {}
_shared[MEMBERS // 8] = len(_wakeups) + 1


def register(address: int) -> int:
    """A C function's number in the table. Unlike an address, that can stand in a cached program."""
    table = _shared[KERNELS // 8 :]
    number = int(np.flatnonzero((table == address) | (table == 0))[0])
    table[number] = address
    return number


@compiled
def registered(number: int) -> int:
    return memory.read(shared_address() + KERNELS + 8 * number)


def wake() -> None:
    for member, wakeup in enumerate(_wakeups, 1):
        if member not in _workers or not _workers[member].is_alive():
            _poll(member, 0)  # compiles it, on this thread
            _workers[member] = thread = Thread(target=_worker_loop, args=(member, wakeup), daemon=True)
            thread.start()
        if wakeup.empty():
            wakeup.put(None)


@compiled
def run(kernel: int, argument: int, tasks: int) -> bool:
    """Whether every task succeeded."""
    shared, failed = shared_address(), 0
    members = memory.read(shared + MEMBERS)
    if memory.add(shared + CALLERS, 1) or members < 2 or tasks < 2:  # another model may be using the team
        for task in range(tasks):
            failed += not memory.call(kernel, argument, task)
    else:
        memory.write(shared + KERNEL, kernel)
        memory.write(shared + ARGUMENT, argument)
        memory.write(shared + UNFINISHED, tasks)
        memory.write(shared + FAILED, 0)
        for member in range(members):
            first, end = tasks * member // members, tasks * (member + 1) // members
            memory.write(shared + QUEUES + member * LINE, end << 32 | first)
        _work(shared, 0)
        spins = 0
        while memory.read(shared + UNFINISHED):
            spins += 1
            if spins % SPINS_TO_YIELD == 0:  # the worker has lost its core, perhaps to this thread
                memory.sched_yield()
        failed = memory.read(shared + FAILED)
    memory.add(shared + CALLERS, -1)
    return not failed


@compiled
def _work(shared: int, member: int) -> None:
    """A queue's end and next task share a word, so one atomic addition claims a task of the current call."""
    members, done = memory.read(shared + MEMBERS), 0
    for other in range(member, member + members):
        queue = shared + QUEUES + (other if other < members else other - members) * LINE
        while _holds_task(memory.read(queue)):
            claim = memory.add(queue, 1)
            if _holds_task(claim):
                kernel, argument = memory.read(shared + KERNEL), memory.read(shared + ARGUMENT)
                if not memory.call(kernel, argument, claim & 0xFFFFFFFF):
                    memory.write(shared + FAILED, 1)
                done += 1
    if done:
        memory.add(shared + UNFINISHED, -done)


@compiled
def _holds_task(queue: int) -> bool:
    return queue & 0xFFFFFFFF < queue >> 32


@compiled
def _poll(member: int, max_spins: int) -> None:
    shared, idle = shared_address(), 0
    while idle < max_spins and not memory.read(shared + CLOSING):
        idle += 1
        # Polling only its own queue, a worker does not start in the middle of another's stream of weights.
        if _holds_task(memory.read(shared + QUEUES + member * LINE)):
            _work(shared, member)
            idle = 0
        if idle % SPINS_TO_YIELD == SPINS_TO_YIELD - 1:
            memory.sched_yield()


def _worker_loop(member: int, wakeup: SimpleQueue[None]) -> None:
    with suppress(Empty):
        while not _shared[CLOSING // 8]:
            wakeup.get(timeout=IDLE_SECONDS)
            _poll(member, SPINS_TO_SLEEP)


@atexit.register
def _close() -> None:
    """No thread may be in compiled code when Python frees it."""
    _shared[CLOSING // 8] = 1
    for member, thread in _workers.items():
        _wakeups[member - 1].put(None)
        if thread.is_alive():
            thread.join()
