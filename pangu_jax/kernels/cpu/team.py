"""Threads that share the tasks of one kernel call.

A step makes hundreds of calls of some tens of microseconds, which is what waking a thread takes. So helpers
are woken once a step and then watch a board. Each member has a queue of neighbouring tasks and takes from
the others' when its own is empty, so a call never waits for a helper that is asleep or has no core.
"""

import atexit
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue

import numpy as np
from llvmlite import binding

from input_pipeline.io.workers import usable_cores
from pangu_jax.kernels.cpu import memory
from pangu_jax.kernels.cpu.compiling import compiled
from pangu_jax.kernels.cpu.pool import give_way

MAX_MEMBERS = 32
LOOKS = 50_000  # at a board that does not change, before a thread offers its core to others: some 50 µs
PATIENCE = 60 * LOOKS  # before a helper sleeps
IDLE_SECONDS = 5  # asleep, before a helper ends

# Byte offsets in the board. What threads write to has a cache line to itself.
LINE = 128
MEMBERS, CLOSING = 0, 8
KERNEL, ARGUMENT = LINE, LINE + 8
TAKEN, UNFINISHED, QUEUES = 2 * LINE, 3 * LINE, 4 * LINE
KERNELS = QUEUES + MAX_MEMBERS * LINE  # a table of addresses
_board = np.zeros(KERNELS // 8 + 64, np.int64)
binding.add_symbol("pangu_team_board", _board.ctypes.data)
board_address = memory.symbol_address("pangu_team_board")
# Unlike an Event, a SimpleQueue holds no lock that Ctrl-C could leave taken.
_alarms = [SimpleQueue[None]() for _ in range(min(usable_cores(), MAX_MEMBERS) - 1)]
_helpers: dict[int, threading.Thread] = {}
_board[MEMBERS // 8] = len(_alarms) + 1


def enrol(address: int) -> int:
    """Enters a C function, and returns its number: unlike an address, that can stand in a cached program."""
    table = _board[KERNELS // 8 :]
    number = int(np.count_nonzero(table))
    table[number] = address
    return number


@compiled
def enrolled(number: int) -> int:
    return memory.read(board_address() + KERNELS + 8 * number)


def wake() -> None:
    for member, alarm in enumerate(_alarms, 1):
        if member not in _helpers or not _helpers[member].is_alive():
            _watch(member, 0)  # compiles it, on this thread
            _helpers[member] = threading.Thread(target=_help_out, args=(member, alarm), daemon=True)
            _helpers[member].start()
        if alarm.empty():
            alarm.put(None)


@compiled
def run(kernel: int, argument: int, tasks: int) -> None:
    board = board_address()
    members = memory.read(board + MEMBERS)
    if memory.add(board + TAKEN, 1) or members < 2 or tasks < 2:  # another model may be using the team
        for task in range(tasks):
            memory.call(kernel, argument, task)
    else:
        memory.write(board + KERNEL, kernel)
        memory.write(board + ARGUMENT, argument)
        memory.write(board + UNFINISHED, tasks)
        for member in range(members):
            first, end = tasks * member // members, tasks * (member + 1) // members
            memory.write(board + QUEUES + member * LINE, end << 32 | first)
        _work(board, 0)
        looks = 0
        while memory.read(board + UNFINISHED):
            looks += 1
            if looks % LOOKS == 0:  # the helper has lost its core, perhaps to this thread
                give_way()
    memory.add(board + TAKEN, -1)


@compiled
def _work(board: int, member: int) -> None:
    """A queue's end and next task share a word, so one atomic addition claims a task of the current call."""
    members, done = memory.read(board + MEMBERS), 0
    for other in range(member, member + members):
        queue = board + QUEUES + (other if other < members else other - members) * LINE
        while _holds_task(memory.read(queue)):
            claim = memory.add(queue, 1)
            if _holds_task(claim):
                memory.call(memory.read(board + KERNEL), memory.read(board + ARGUMENT), claim & 0xFFFFFFFF)
                done += 1
    if done:
        memory.add(board + UNFINISHED, -done)


@compiled
def _holds_task(queue: int) -> bool:
    return queue & 0xFFFFFFFF < queue >> 32


@compiled
def _watch(member: int, patience: int) -> None:
    board, idle = board_address(), 0
    while idle < patience and not memory.read(board + CLOSING):
        idle += 1
        # Watching only its own queue, a helper does not start in the middle of another's stream of weights.
        if _holds_task(memory.read(board + QUEUES + member * LINE)):
            _work(board, member)
            idle = 0
        if idle % LOOKS == LOOKS - 1:
            give_way()


def _help_out(member: int, alarm: SimpleQueue[None]) -> None:
    with suppress(Empty):
        while not _board[CLOSING // 8]:
            alarm.get(timeout=IDLE_SECONDS)
            _watch(member, PATIENCE)


@atexit.register
def _close() -> None:
    """No thread may be in compiled code when Python frees it."""
    _board[CLOSING // 8] = 1
    for member, thread in _helpers.items():
        _alarms[member - 1].put(None)
        if thread.is_alive():
            thread.join()
