"""Which GPUs each process takes, so that every GPU of a job is used once.

Launchers show a process all the GPUs of its server, some, or one, and number those from 0. So a local rank
does not say which to take, but the GPUs' UUIDs do.
"""

import ctypes
from collections import defaultdict
from collections.abc import Sequence

from input_pipeline.io.errors import UserError


def visible_gpus() -> list[str]:
    """The UUID of each GPU that CUDA shows this process, in CUDA's order. This opens none of them."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    uuids = []
    for ordinal in range(count.value):
        if driver.cuDeviceGet(ctypes.byref(device), ordinal) or driver.cuDeviceGetUuid_v2(uuid, device):
            return []
        uuids.append(uuid.raw.hex())
    return uuids


def assign_gpus(visible: Sequence[Sequence[str]]) -> list[list[int]]:
    """For each process, the places in its own list that it takes. Those that see the same GPUs split them."""
    groups: dict[frozenset[str], list[int]] = defaultdict(list)
    for process, uuids in enumerate(visible):
        groups[frozenset(uuids)].append(process)
    taken: list[list[int]] = [[] for _ in visible]
    first_seen_by: dict[str, int] = {}
    for processes in groups.values():
        first, uuids = processes[0], visible[processes[0]]
        if other := [first_seen_by[uuid] for uuid in uuids if uuid in first_seen_by]:
            raise UserError(
                f"processes {other[0]} and {first} see some of the same GPUs, but not all; "
                "let each see all of its server's GPUs, or only its own"
            )
        first_seen_by |= dict.fromkeys(uuids, first)
        share, left_over = divmod(len(uuids), len(processes))
        if left_over:
            raise UserError(
                f"{len(processes)} processes cannot split the {len(uuids)} GPUs that process {first} sees "
                "evenly; start one process a GPU, or one a server"
            )
        for turn, process in enumerate(processes):
            taken[process] = [visible[process].index(x) for x in uuids[turn * share : (turn + 1) * share]]
    for process, places in enumerate(taken):
        if len(places) != len(taken[0]):
            raise UserError(
                f"process {process} has {len(places)} GPUs and process 0 has {len(taken[0])}, but all need "
                "the same number; check nvidia-smi there, or start one process a GPU"
            )
    return taken
