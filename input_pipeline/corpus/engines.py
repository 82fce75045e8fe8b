"""MapReduce engines. A step is a function of a partition's number and the messages shuffled to it."""

import operator
import pickle
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from tqdm import tqdm

from input_pipeline.io.workers import process_pool

T = TypeVar("T")


class Message(NamedTuple):
    to: int
    topic: str
    payload: Any


class Shuffled(NamedTuple):
    """A step's output. The driver learns the topics, and the messages stay with the engine."""

    topics: frozenset[str]
    messages: Any


Received = Callable[[str], Iterator[Any]]  # the payloads of one topic, in no particular order
ShuffleStep = Callable[[int, Received], Iterable[Message]]


class Engine(Protocol):
    workers: int

    def map_sum(self, function: Callable[[Any], T], tasks: Sequence[Any], label: str) -> T:
        """The sum of `function` over `tasks`."""

    def shuffle(self, step: ShuffleStep, parts: int, data: Shuffled | None, label: str) -> Shuffled:
        """Runs `step` on each partition and shuffles what it yields. The input is then deleted."""

    def reduce(self, step: Callable[[int, Received], T], parts: int, data: Shuffled | None, label: str) -> T:
        """The sum of `step` over the partitions."""

    def close(self) -> None: ...


class _Spilled(NamedTuple):
    topic: str
    file: Path
    offset: int


_Partition = tuple[int, list[_Spilled]]


class LocalEngine:
    """Processes on this machine. Messages wait in files under `spill`."""

    def __init__(self, workers: int, spill: Path) -> None:
        self.workers = workers
        self._spill = spill
        self._stack = ExitStack()
        self._pool: ProcessPoolExecutor | None = None

    def map_sum(self, function: Callable[[Any], T], tasks: Sequence[Any], label: str) -> T:
        return reduce(operator.add, self._map(function, tasks, label))

    def shuffle(self, step: ShuffleStep, parts: int, data: Shuffled | None, label: str) -> Shuffled:
        messages = defaultdict(list)
        for sent in self._map(partial(_shuffle_write, step, self._spill), _partitions(parts, data), label):
            for to, message in sent:
                messages[to].append(message)
        for file in {message.file for used in data.messages.values() for message in used} if data else ():
            file.unlink()
        return Shuffled(frozenset(message.topic for some in messages.values() for message in some), messages)

    def reduce(self, step: Callable[[int, Received], T], parts: int, data: Shuffled | None, label: str) -> T:
        return self.map_sum(partial(_run_step, step), _partitions(parts, data), label)

    def close(self) -> None:
        self._stack.close()

    def _map(self, function: Callable[[Any], T], tasks: Sequence[Any], label: str) -> Iterator[T]:
        results: Iterator[T] = map(function, tasks)
        with self._stack:  # a fault ends the pool, which names it
            if self.workers > 1 and len(tasks) > 1:
                self._pool = self._pool or self._stack.enter_context(process_pool(self.workers))
                results = self._pool.map(function, tasks)
            yield from tqdm(results, label, len(tasks), leave=False, disable=None)
            running = self._stack.pop_all()
        self._stack = running


def _partitions(parts: int, data: Shuffled | None) -> list[_Partition]:
    return [(part, data.messages.get(part, []) if data else []) for part in range(parts)]


def _run_step(step: Callable[[int, Received], T], partition: _Partition) -> T:
    part, messages = partition

    def received(topic: str) -> Iterator[Any]:
        for message in messages:
            if message.topic == topic:
                with message.file.open("rb") as file:
                    file.seek(message.offset)
                    yield pickle.load(file)

    return step(part, received)


def _shuffle_write(step: ShuffleStep, spill: Path, partition: _Partition) -> list[tuple[int, _Spilled]]:
    path = spill / uuid.uuid4().hex
    sent = []
    with path.open("wb") as file:
        for to, topic, payload in _run_step(step, partition):
            sent.append((to, _Spilled(topic, path, file.tell())))
            pickle.dump(payload, file, protocol=5)
    return sent
