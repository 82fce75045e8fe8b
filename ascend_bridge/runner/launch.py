"""One host's part of a launch: the self-check and then training, each under msrun."""

import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from . import folder
from .errors import RunnerError
from .plan import RunPlan
from .signals import stop_on_signal

POLL_SECONDS = 0.2
# Hosts may be started by hand, and ranks compile and save at their own pace. It is the most that
# HCCL_CONNECT_TIMEOUT takes; that one's default is 120, and msrun's is 600.
TIMEOUT_SECONDS = 7200
SCHEDULER_GRACE_SECONDS = 120


@dataclass(frozen=True)
class Host:
    world_size: int
    chips: int
    node_rank: int
    master_address: str
    master_port: int

    @classmethod
    def from_environment(cls, world_size: int) -> "Host":
        chips, node_rank = min(_number("CHIPS_PER_HOST", 8), world_size), 0
        if chips < world_size:
            if not (os.environ.get("MASTER_ADDR") and os.environ.get("NODE_RANK")):
                raise RunnerError(
                    f"{world_size} chips span several hosts; set MASTER_ADDR to the address of host 0, "
                    "and NODE_RANK to the number of this host, from 0"
                )
            node_rank = _number("NODE_RANK", 0)
            if not chips or world_size % chips or node_rank >= world_size // chips:
                raise RunnerError(
                    f"{world_size} chips must fill hosts of {chips} (CHIPS_PER_HOST), "
                    "numbered from 0 (NODE_RANK)"
                )
        address = os.environ.get("MASTER_ADDR") or "127.0.0.1"
        return cls(world_size, chips, node_rank, address, _number("MASTER_PORT", 8118))

    def msrun(self, logs: Path, port_offset: int) -> list[str]:
        flags = {
            "worker_num": self.world_size,
            "local_worker_num": self.chips,
            "node_rank": self.node_rank,
            "master_addr": self.master_address,
            "master_port": self.master_port + port_offset,
            "log_dir": logs,
            "cluster_time_out": _number("MS_TOPO_TIMEOUT", TIMEOUT_SECONDS),
            "join": True,
            "tail_worker_log": self.world_size - 1,
        }
        return ["msrun", *(f"--{name}={value}" for name, value in flags.items())]


def launch(export: Path, flags: Sequence[str]) -> None:
    """`flags` go to both jobs."""
    stop = stop_on_signal(abort=lambda: _signal_children(signal.SIGKILL))
    host = Host.from_environment(RunPlan.read(export / folder.PLAN).parallel.chips)
    for variable in ("HCCL_CONNECT_TIMEOUT", "HCCL_EXEC_TIMEOUT"):
        os.environ.setdefault(variable, str(TIMEOUT_SECONDS))
    # A self-check has nothing to save. But other hosts go on to training, and learn of a stop only there.
    is_only_host = host.chips == host.world_size
    for number, job in enumerate(("check", "train")):
        command, logs = ["python3", "-m", "runner", job, *flags], export / "logs" / job
        disposable = job == "check" and is_only_host
        if host.world_size == 1:
            status = _wait(subprocess.Popen(command), stop, disposable)
        else:
            logs.mkdir(parents=True, exist_ok=True)
            with (logs / f"msrun_{host.node_rank}.log").open("w") as log:
                msrun = subprocess.Popen([*host.msrun(logs, number), *command], stderr=log)
            status = _wait(msrun, stop, disposable)
        if disposable and stop.is_set():
            return
        if status:
            sys.exit(abs(status) if host.world_size == 1 else _first_error(host, logs))


def _wait(process: subprocess.Popen, stop: threading.Event, disposable: bool) -> int:
    """Passes a stop on, again and again, since msrun may not have started its workers yet."""
    announced, deadline = False, math.inf
    while process.poll() is None:
        if stop.is_set():
            if not announced and not disposable:
                print("stopping after a save; a second Ctrl-C does not wait", file=sys.stderr)
            announced = True
            _signal_children(signal.SIGKILL if disposable else signal.SIGTERM)
        # If a worker fails before it has joined, msrun waits for its scheduler until the cluster's time-out.
        if _has_workers():
            deadline = time.monotonic() + SCHEDULER_GRACE_SECONDS
        elif time.monotonic() > deadline:
            _signal_children(signal.SIGKILL)
        time.sleep(POLL_SECONDS)
    return process.returncode


def _has_workers() -> bool:
    """msrun starts each worker, and nothing else, in a session of its own."""
    for child in psutil.Process().children(recursive=True):
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getsid(child.pid) == child.pid and child.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def _signal_children(number: int) -> None:
    """msrun passes no signal on."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.send_signal(number)


def _first_error(host: Host, logs: Path) -> str:
    ranks = range(host.node_rank * host.chips, (host.node_rank + 1) * host.chips)
    for log in (logs / f"worker_{rank}.log" for rank in reversed(ranks)):
        for line in log.read_text(errors="replace").splitlines() if log.exists() else ():
            if line.startswith("error: "):
                return f"{line} (from {log})"
    return f"error: the job failed; see the logs in {logs}"


def _number(variable: str, default: int) -> int:
    value = os.environ.get(variable) or str(default)
    if not value.isdecimal():
        raise RunnerError(f"{variable} must be a whole number, not {value}")
    return int(value)
