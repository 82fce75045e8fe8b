"""Where the steps run. A step is a function of a part's number and the messages sent to that part."""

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


class Mail(NamedTuple):
    """What a step sent. The driver learns the topics, and the messages stay with the engine."""

    topics: frozenset[str]
    messages: Any


Inbox = Callable[[str], Iterator[Any]]  # the payloads of one topic, in no particular order
Sender = Callable[[int, Inbox], Iterable[Message]]


class Engine(Protocol):
    workers: int

    def total(self, function: Callable[[Any], T], tasks: Sequence[Any], label: str) -> T:
        """The sum of `function` over `tasks`."""

    def exchange(self, step: Sender, parts: int, mail: Mail | None, label: str) -> Mail:
        """Runs `step` on each part. It uses up `mail`."""

    def conclude(self, step: Callable[[int, Inbox], T], parts: int, mail: Mail | None, label: str) -> T:
        """The sum of `step` over the parts."""

    def close(self) -> None: ...


class _Letter(NamedTuple):
    topic: str
    file: Path
    offset: int


class LocalEngine:
    """Processes on this machine. Messages wait in files under `spill`."""

    def __init__(self, workers: int, spill: Path) -> None:
        self.workers = workers
        self._spill = spill
        self._stack = ExitStack()
        self._pool: ProcessPoolExecutor | None = None

    def total(self, function: Callable[[Any], T], tasks: Sequence[Any], label: str) -> T:
        return reduce(operator.add, self._map(function, tasks, label))

    def exchange(self, step: Sender, parts: int, mail: Mail | None, label: str) -> Mail:
        letters = defaultdict(list)
        for sent in self._map(partial(_post, step, self._spill), _deliveries(parts, mail), label):
            for to, letter in sent:
                letters[to].append(letter)
        for file in {letter.file for used in mail.messages.values() for letter in used} if mail else ():
            file.unlink()
        return Mail(frozenset(letter.topic for box in letters.values() for letter in box), letters)

    def conclude(self, step: Callable[[int, Inbox], T], parts: int, mail: Mail | None, label: str) -> T:
        return self.total(partial(_deliver, step), _deliveries(parts, mail), label)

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


def _deliveries(parts: int, mail: Mail | None) -> list[tuple[int, list[_Letter]]]:
    return [(part, mail.messages.get(part, []) if mail else []) for part in range(parts)]


def _deliver(step: Callable[[int, Inbox], T], delivery: tuple[int, list[_Letter]]) -> T:
    part, letters = delivery

    def inbox(topic: str) -> Iterator[Any]:
        for letter in letters:
            if letter.topic == topic:
                with letter.file.open("rb") as file:
                    file.seek(letter.offset)
                    yield pickle.load(file)

    return step(part, inbox)


def _post(step: Sender, spill: Path, delivery: tuple[int, list[_Letter]]) -> list[tuple[int, _Letter]]:
    path = spill / uuid.uuid4().hex
    sent = []
    with path.open("wb") as file:
        for to, topic, payload in _deliver(step, delivery):
            sent.append((to, _Letter(topic, path, file.tell())))
            pickle.dump(payload, file, protocol=5)
    return sent
