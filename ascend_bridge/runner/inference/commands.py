"""`generate` and `score`, with the flags and output of the JAX commands."""

import argparse
import json
import math
import re
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from .. import folder
from ..errors import RunnerError
from .generation import Request, decode_steps, score
from .plan import DEFAULT_STREAMS, InferencePlan
from .prompts import read_records
from .sampling import Settings
from .tokenizer import Tokenizer
from .weights import weight_reader

if TYPE_CHECKING:
    from .decoder import Decoder

T = TypeVar("T")


class Exported:
    """MindSpore starts only in `decoder`, so that bad input is refused at once."""

    def __init__(self, export: Path, args: argparse.Namespace) -> None:
        self.export, self.args = export, args
        self.plan = InferencePlan.read(export / folder.INFERENCE_PLAN)
        self.read_weight = weight_reader(export, self.plan.model, args.step)
        file = export / folder.TOKENIZER
        self.tokenizer = Tokenizer(file, self.plan.segments_words) if file.exists() else None

    def encode(self, text: str | list[int]) -> list[int]:
        if isinstance(text, str):
            if not self.tokenizer:
                raise RunnerError("this model has no tokenizer, so it takes ids and not text")
            text = self.tokenizer.encode(text)
        vocab_size = self.plan.model.vocab_size
        if outside := [token for token in text if not 0 <= token < vocab_size]:
            raise RunnerError(f"id {outside[0]} is outside the model's vocabulary of {vocab_size:,}")
        return text

    def each_input(self, use: Callable[[list[int]], T]) -> Iterator[T]:
        for place, record in chain.from_iterable(map(read_records, self.args.input)):
            try:
                yield use(self.encode(record))
            except RunnerError as error:
                raise RunnerError(f"{place}: {error}") from None

    def decoder(self, prompts: int, streams: int | None = None) -> "Decoder":
        args, plan = self.args, self.plan
        room = plan.streams_that_fit(args.dtype) if args.device == "Ascend" else prompts
        slots = min(prompts, streams or max(min(DEFAULT_STREAMS, room), 1))
        if slots > room:
            fix = f"; pass --streams={room}" if room else ""
            raise RunnerError(plan.too_large(slots, args.dtype) + fix)

        from ..cluster import use_device
        from .decoder import Decoder
        from .self_check import self_check

        use_device(args.device, args.untested_version)
        self_check(self.export, plan, args.dtype)
        decoder = Decoder(plan, slots, args.dtype)
        decoder.load(self.read_weight)
        return decoder


def generate(export: Path, args: argparse.Namespace) -> None:
    given = {name: value for name in Settings.__annotations__ if (value := vars(args)[name]) is not None}
    given["stop"] = [_unescaped(text) for text in args.stop if text]
    settings = Settings(**given)
    model = Exported(export, args)
    if not model.tokenizer and (settings.stop or not args.json):
        raise RunnerError("this model has no tokenizer, so it gives only ids; pass --json, and no --stop")

    def request(ids: list[int]) -> Request:
        return Request(ids, settings, model.plan, model.tokenizer)

    unprinted = deque(
        model.each_input(request) if args.input else [request(model.encode(_unescaped(args.prompt)))]
    )
    printed = 0  # characters of the first unfinished answer
    for _ in chain(decode_steps(model.decoder(len(unprinted), args.streams), unprinted), [None]):
        while unprinted and unprinted[0].finish_reason:
            done = unprinted.popleft()
            print(_as_json(done) if args.json else done.text[printed:], flush=True)
            printed = 0
        if unprinted and not args.json:
            print(unprinted[0].text[printed:], end="", flush=True)
            printed = len(unprinted[0].text)


def score_texts(export: Path, args: argparse.Namespace) -> None:
    model = Exported(export, args)
    texts = list(model.each_input(list))
    decoder = model.decoder(prompts=1)
    for ids in texts:
        logprobs = score(decoder, ids)
        perplexity = math.exp(min(-math.fsum(logprobs) / len(logprobs), 700)) if logprobs else None
        print(json.dumps({"ids": ids, "logprobs": logprobs, "perplexity": perplexity}), flush=True)


def _unescaped(text: str) -> str:
    return re.sub(r"\\([nt\\])", lambda match: {"n": "\n", "t": "\t"}.get(match[1], "\\"), text)


def _as_json(request: Request) -> str:
    ids = request.ids[request.prompt_length :]
    fields = {"text": request.text, "ids": ids, "finish_reason": request.finish_reason}
    return json.dumps(fields, ensure_ascii=False)
