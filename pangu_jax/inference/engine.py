"""Continuous batching: each step advances every running stream, and lets new ones in where there is room."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from jax import Array

from pangu_jax.inference import sampling
from pangu_jax.inference.batch import Batch, bucket, stand_in
from pangu_jax.inference.cells import CellPool, Prefix
from pangu_jax.inference.decoder import Decoder
from pangu_jax.inference.request import Settings
from pangu_jax.inference.scoring import Scored, score_tree
from pangu_jax.inference.stream import Stream
from pangu_jax.runtime import compilation_cache, refuse_fork

T = TypeVar("T")


class Turn(NamedTuple):
    """A stream's tokens from `start` to `stop`: its newest one, or a piece of its prompt."""

    stream: Stream
    start: int
    stop: int

    @property
    def draws(self) -> bool:
        return self.stop == len(self.stream.ids)

    @property
    def wanted(self) -> int:
        """How many of its last tokens need logits."""
        return self.stop - self.start if self.stream.scores_prompt else int(self.draws)


class Flight(NamedTuple):
    """A step that the device has been given, and whose tokens have not been read."""

    streams: list[Stream]  # that draw in it
    drawn: sampling.Drawn


class Engine:
    """Threads may share one, and an exception or Ctrl-C at any point leaves it usable."""

    def __init__(self, decoder: Decoder, choices: int) -> None:
        """Only ids below `choices` are generated."""
        self.decoder, self._choices = decoder, choices
        self.streams: list[Stream] = []  # unfinished, in order of arrival
        self.running: list[Stream] = []  # the first of those, which hold cells
        self._aborted: deque[Stream] = deque()
        self._pool = CellPool(decoder.slots)
        self._flights: deque[Flight] = deque()
        self._lock, self._is_consistent = threading.RLock(), True

    @property
    def load(self) -> int:
        return len(self.streams)

    def submit(self, *streams: Stream) -> None:
        self.streams.extend(streams)

    def abort(self, *streams: Stream) -> None:
        """Takes effect at the next step. It takes no lock, since the collector may call it during a step."""
        self._aborted.extend([stream for stream in streams if not stream.finish_reason])

    def step(self) -> list[Stream]:
        """Returns the streams that gained a token or finished."""
        return self._exclusively(self._step)

    def score(self, items: Sequence[Scored], cancelled: threading.Event) -> list[np.ndarray]:
        """See `score_tree`. Running streams go on first if they leave it no room."""
        return self._exclusively(lambda: self._score(items, cancelled))

    def _exclusively(self, work: Callable[[], T]) -> T:
        """Nothing is cleaned up after a failure, as that could be interrupted too. The next call recovers."""
        refuse_fork()
        with self._lock:
            if not self._is_consistent:
                self._recover()
            self._is_consistent = False
            result = work()
            self._is_consistent = True
            return result

    def _recover(self) -> None:
        """Drops the whole cache. Running streams keep their tokens, and have them computed again."""
        self.decoder.reset()
        self._pool, self._flights = CellPool(self.decoder.slots), deque()
        for stream in self.running:
            stream.rewind(sampling.noise_width(self._choices))
            if stream.finish_reason and stream in self.streams:
                self.streams.remove(stream)
        self.running = []

    def _remove(self, stream: Stream) -> None:
        if stream in self.streams:
            self.streams.remove(stream)
        if stream in self.running:
            self.running.remove(stream)
            self._pool.release(stream.cells, stream.ids[: stream.filled])

    def _step(self) -> list[Stream]:
        while self._aborted:
            self._remove(self._aborted[0])
            self._aborted.popleft()
        while len(self._flights) <= self.decoder.kernels.steps_ahead and (turns := self._schedule()):
            if not (flight := self._launch(turns)):
                break
            self._flights.append(flight)
        if not self._flights:
            return []
        streams, drawn = self._flights.popleft()
        advanced = {n: stream for n, stream in enumerate(streams) if stream in self.running}
        tokens = drawn.tokens(list(advanced))
        for stream, token in zip(advanced.values(), tokens, strict=True):
            stream.accept(token)
            if stream.finish_reason:
                self._remove(stream)
        return list(advanced.values())

    def _score(self, items: Sequence[Scored], cancelled: threading.Event) -> list[np.ndarray]:
        count, nothing = self.decoder.config.seq_len + self.decoder.max_tokens, np.zeros(0, np.int32)
        while not (reserved := self._pool.reserve(count, nothing, ())):
            self._step()
        logprobs = score_tree(self.decoder, items, reserved[0], cancelled)
        self._pool.release(reserved[0], nothing)
        return logprobs

    @compilation_cache()
    def warm_up(self) -> None:
        """Compiles each size of step that generation takes, so that it never waits for the compiler."""
        self._exclusively(self._warm_up)

    def _warm_up(self) -> None:
        nothing = np.zeros(0, np.int32)
        cells, _ = self._pool.reserve(self.decoder.max_tokens, nothing, ()) or (nothing, 0)
        draw = sampling.Draw(0, Settings(logprobs=1), nothing, 0, np.random.default_rng(0))
        for size in self.decoder.kernels.buckets if len(cells) else ():
            zeros, places = np.zeros(size), np.arange(size)
            self._sample(
                self.decoder.step(Batch(zeros, zeros, places, [0], cells[:size], places + 1)), [draw]
            )
        self._pool.release(cells, nothing)

    def _schedule(self) -> list[Turn]:
        """Streams in order of arrival, so that only the newest can be part way through its prompt."""
        turns: list[Turn] = []
        room, seen = self.decoder.max_tokens, 0
        while room and (seen < len(self.running) or self._admit()):
            stream, seen = self.running[seen], seen + 1
            if not stream.has_drawn_all:
                turns.append(Turn(stream, stream.filled, min(len(stream.ids), stream.filled + room)))
                room -= turns[-1].stop - turns[-1].start
        return turns

    def _admit(self) -> bool:
        if len(self.running) == min(len(self.streams), self.decoder.streams):
            return False
        stream = self.streams[len(self.running)]
        # The running streams' tokens are in the cache or in this step, and a layer writes before it reads.
        running = (Prefix(other.ids, other.cells) for other in self.running)
        unwanted = stream.ids[: 0 if stream.scores_prompt else -1]
        if reserved := self._pool.reserve(stream.cells_needed, unwanted, running):
            stream.cells, stream.filled = reserved
            self.running.append(stream)
        return reserved is not None

    def _launch(self, turns: list[Turn]) -> Flight | None:
        logits_WV, draws, row = self.decoder.step(_batch(turns)), {}, 0
        for turn in turns:
            stream, settings = turn.stream, turn.stream.settings
            start = max(turn.start, stream.lead)
            if stream.scores_prompt and len(known := stream.ids[start + 1 : turn.stop + 1].tolist()):
                rows = range(row + start - turn.start, row + start - turn.start + len(known))
                stream.prompt_tokens += sampling.look_up(logits_WV, rows, known, settings.logprobs)
            row += turn.wanted
            if turn.draws:
                draws[stream] = sampling.Draw(
                    row - 1, settings, stream.ids, stream.prompt_length, stream.random
                )
        flight = Flight(list(draws), self._sample(logits_WV, list(draws.values()))) if draws else None
        for stream, _, stop in turns:
            stream.filled = stop
        for n, stream in enumerate(draws):
            stream.expect(stand_in(n))
        return flight

    def _sample(self, logits_WV: Array, draws: list[sampling.Draw]) -> sampling.Drawn:
        decoder = self.decoder
        rows = min(len(logits_WV), bucket(decoder.streams, decoder.kernels.buckets))
        drawn = sampling.sample(
            logits_WV, draws, decoder.drawn_D, rows, self._choices, decoder.config.seq_len
        )
        decoder.drawn_D = drawn.ids
        return drawn


def _batch(turns: list[Turn]) -> Batch:
    parts, tokens, keys = [], 0, 0
    for turn in turns:
        stream, start, stop = turn
        positions = np.arange(start, stop)
        tokens += stop - start
        wanted, until = np.arange(tokens - turn.wanted, tokens), np.full(stop, keys + stop)
        parts.append(
            Batch(stream.ids[start:stop], positions, keys + positions, wanted, stream.cells[:stop], until)
        )
        keys += stop
    return Batch(*map(np.concatenate, zip(*parts, strict=True)))
