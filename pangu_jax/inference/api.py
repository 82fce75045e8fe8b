"""`pangu_jax.load` returns a `LanguageModel`."""

import copy
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise, repeat
from typing import Any, Literal

import numpy as np

from input_pipeline.io.errors import UserError
from input_pipeline.readers.decoding import PathLike
from pangu_jax.inference.decoder import Decoder
from pangu_jax.inference.devices import choose_kernels, spread
from pangu_jax.inference.engine import Engine
from pangu_jax.inference.request import Completion, Score, SettingError, Settings
from pangu_jax.inference.scoring import Scored, in_tree_order
from pangu_jax.inference.stream import Stream
from pangu_jax.runtime import compilation_cache, start_jax_for_inference
from pangu_jax.storage.model_folder import StoredModel
from pangu_jax.storage.prompt_file import open_prompted, vectors_for

Text = str | Sequence[int] | np.ndarray  # or its ids
MAX_STREAMS = 128


class LanguageModel:
    """Generates and scores. Keyword settings are the fields of `Settings`. Threads may share one."""

    def __init__(
        self,
        model: PathLike | StoredModel,
        *,
        prompt_vectors: PathLike | Mapping[str, PathLike] | None = None,
        streams: int = 16,
        tensor: int | None = None,
        cache_tokens: int | None = None,
        devices: Sequence[Any] | None = None,
        kernels: Literal["auto", "xla", "cpu"] = "auto",
    ) -> None:
        """Each copy of the model is sharded over `tensor` devices, and decodes `streams` answers at once.

        One file or run of `prompt_vectors` goes before every text. Several, by name, share the weights and
        the cache, and `prompted[name]` is the model with that one.
        """
        if not 1 <= streams <= MAX_STREAMS:
            raise SettingError("streams", f"must be from 1 to {MAX_STREAMS}, not {streams}")
        start_jax_for_inference()
        stored, own = (model, None) if isinstance(model, StoredModel) else open_prompted(model)
        named = prompt_vectors if isinstance(prompt_vectors, Mapping) else {}
        if prompt_vectors is not None and not isinstance(prompt_vectors, Mapping):
            own = vectors_for(stored, prompt_vectors)
        tables = [vectors_for(stored, each) for each in named.values()] + ([] if own is None else [own])
        self.config, self.tokenizer, self.end_id = stored.config, stored.tokenizer, stored.end_id
        groups, cells = spread(stored, devices, tensor, streams)
        cells = min(cache_tokens or cells, streams * self.config.seq_len)
        chosen = choose_kernels(stored, groups[0], kernels)
        choices = min(self.config.vocab_size, (self.tokenizer or self.config).vocab_size)
        self.engines = [
            Engine(Decoder(stored, group, chosen, streams, cells, tables), choices) for group in groups
        ]
        self._lead = np.zeros(0, np.int32)
        self.prompted: dict[str, LanguageModel] = {}
        bounds = np.cumsum([self.config.vocab_size, *map(len, tables)])
        leads = [np.arange(*pair, dtype=np.int32) for pair in pairwise(bounds)]
        self.prompted = {
            name: copy.copy(self)._led_by(lead) for name, lead in zip(named, leads, strict=False)
        }
        if own is not None:
            self._led_by(leads[-1])

    def generate(self, prompt: Any, **settings: Any) -> Any:
        """A `Completion` of one prompt, or a list of them for a list of prompts."""
        chosen = Settings(**settings)
        if _is_one(prompt):
            return self.complete([self.new_stream(prompt, chosen)])[0]
        return self.complete([self.new_stream(each, chosen) for each in prompt])

    def stream(self, prompt: Text, **settings: Any) -> Iterator[str]:
        """The text of `generate`, piece by piece."""
        return self.follow(self.new_stream(prompt, Settings(**settings)))

    def score(self, text: Any) -> Any:
        """A `Score` of one text, or a list of them for a list of texts."""
        sequences = [self.encode(each) for each in ([text] if _is_one(text) else text)]
        logprobs = self.score_continuations([(ids[:1], ids[1:]) for ids in sequences])
        scores = [Score(ids.tolist(), each.tolist()) for ids, each in zip(sequences, logprobs, strict=True)]
        return scores[0] if _is_one(text) else scores

    def score_continuations(self, pairs: Sequence[tuple[Text, Text]]) -> list[np.ndarray]:
        """For each context and continuation, the log-probability of each token of the continuation.

        Whatever pairs have in common at their start is computed once. Past the model's context, text is
        scored in windows that give each token at least half a context.
        """
        windows = [
            _windows(self.encode(context), self.encode(rest), self.config.seq_len) for context, rest in pairs
        ]
        lead = self._lead
        items = [Scored(np.append(lead, ids), len(lead) + start) for each in windows for ids, start in each]
        logprobs = iter(self._on_all_engines(Engine.score, items, [item.ids for item in items]))
        return [
            np.concatenate([np.zeros(0, np.float32), *(next(logprobs) for _ in each)]) for each in windows
        ]

    def encode(self, text: Text) -> np.ndarray:
        if isinstance(text, str):
            if not self.tokenizer:
                raise UserError("this model has no tokenizer, so it takes ids and not text")
            text = self.tokenizer.encode(text)
        ids = text.tolist() if isinstance(text, np.ndarray) else list(map(operator.index, text))
        if ids and not 0 <= min(ids) <= max(ids) < self.config.vocab_size:
            outside = min(ids) if min(ids) < 0 else max(ids)
            raise UserError(f"id {outside} is outside the model's vocabulary of {self.config.vocab_size:,}")
        return np.array(ids, np.int32)

    def new_stream(self, prompt: Text, settings: Settings, sample: int = 0) -> Stream:
        """A checked request, for `complete` or `follow`."""
        ids, seq_len = self.encode(prompt).tolist(), self.config.seq_len
        if not ids:
            raise SettingError("prompt", "is empty; the model needs at least one token to continue")
        if len(ids) > seq_len:
            raise SettingError("prompt", f"has {len(ids):,} tokens, and the model reads at most {seq_len:,}")
        if settings.stop and not self.tokenizer:
            raise SettingError("stop", "needs a model with a tokenizer")
        return Stream(
            self._lead.tolist() + ids,
            settings,
            seq_len=len(self._lead) + seq_len,
            tokenizer=self.tokenizer,
            end_id=self.end_id,
            sample=sample,
            lead=len(self._lead),
        )

    def complete(self, streams: Sequence[Stream]) -> list[Completion]:
        """Runs requests that may each have their own settings."""
        return self._on_all_engines(_complete, streams, [stream.ids for stream in streams])

    def follow(self, stream: Stream) -> Iterator[str]:
        engine, sent = min(self.engines, key=lambda engine: engine.load), 0
        try:
            engine.submit(stream)
            finished = False
            while not finished:
                with compilation_cache():
                    engine.step()
                finished, text = bool(stream.finish_reason), stream.text
                if len(text) > sent:
                    yield text[sent:]
                    sent = len(text)
        finally:
            engine.abort(stream)

    def _led_by(self, lead: np.ndarray) -> "LanguageModel":
        """The vectors take the first positions, so the caller sees a model with a shorter context."""
        self._lead, self.config = lead, replace(self.config, seq_len=self.config.seq_len - len(lead))
        return self

    @compilation_cache()
    def _on_all_engines(
        self, run: Callable[..., list[Any]], items: Sequence[Any], ids: Sequence[np.ndarray]
    ) -> list[Any]:
        """Items that start alike go to the same engine, one after another."""
        order = in_tree_order(ids)
        shares = [[items[n] for n in share] for share in np.array_split(order, len(self.engines))]
        cancelled = threading.Event()
        if len(self.engines) == 1:
            done = run(self.engines[0], shares[0], cancelled)
        else:
            with ThreadPoolExecutor(len(self.engines)) as threads:
                try:
                    results = threads.map(run, self.engines, shares, repeat(cancelled))
                    done = [result for share in results for result in share]
                finally:
                    cancelled.set()  # or Ctrl-C would wait for the whole batch
        return [done[place] for place in np.argsort(order)]


def _complete(engine: Engine, streams: Sequence[Stream], cancelled: threading.Event) -> list[Completion]:
    try:
        engine.submit(*streams)
        for stream in streams:
            while not stream.finish_reason:
                if cancelled.is_set():
                    raise CancelledError
                engine.step()
    finally:
        engine.abort(*streams)
    return [stream.completion() for stream in streams]


def _is_one(text: Any) -> bool:
    return isinstance(text, str) or (len(text) > 0 and isinstance(text[0], int | np.integer))


def _windows(context: np.ndarray, continuation: np.ndarray, seq_len: int) -> list[Scored]:
    if len(continuation) and not len(context):
        raise UserError("a continuation needs a context of at least one token")
    ids, start, windows = np.concatenate([context, continuation]), len(context), []
    while start < len(ids):
        stop = min(max(start + seq_len // 2, seq_len + 1), len(ids))
        first = max(stop - seq_len - 1, 0)
        windows.append(Scored(ids[first:stop], start - first))
        start = stop
    return windows
