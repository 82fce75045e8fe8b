"""The harness's half of `harness.py`, for an environment with `lm_eval[hf]` and `sentencepiece`."""

import json
import sys
import time
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM


def logprobs(model: Any, pairs: list[list[str]]) -> list[float]:
    """The harness's tokenizer and scoring. Its own rule for the join would score a line break that ends the
    examples, and put an end token before an empty context, so the halves are encoded apart, as ours are."""
    requests = []
    for context, continuation in pairs:
        given, scored = model.tok_encode(context), model.tok_encode(continuation)
        requests.append(((context, continuation), given or scored[:1], scored if given else scored[1:]))
    return [logprob for logprob, _ in model._loglikelihood_tokens(requests, disable_tqdm=True)]


def answer(model: Any, job: dict[str, Any], count: int | None = None) -> dict[str, Any]:
    prompts = [Instance("generate_until", {}, tuple(each), 0) for each in job["prompts"][:count]]
    return {
        "logprobs": logprobs(model, job["pairs"][:count]) if job["pairs"] else [],
        "texts": model.generate_until(prompts, disable_tqdm=True) if prompts else [],
    }


def at_best_batch_size(model: Any, job: dict[str, Any]) -> dict[str, Any]:
    """Goes on through the sizes until one is slower than the one before."""
    answer(model, job, count=1)
    seconds: dict[int, float] = {}
    for size in (64, 4, 1) if job["prompts"] else (1, 4, 16, 64):
        model.batch_size_per_gpu = size
        start = time.perf_counter()
        answers = answer(model, job)
        seconds[size] = time.perf_counter() - start
        if seconds[size] > min(seconds.values()):
            break
    print(seconds, file=sys.stderr)
    return answers | {"seconds": seconds}


if __name__ == "__main__":
    harness = HFLM(sys.argv[1], device="cpu", dtype="float32", trust_remote_code=True)
    print(json.dumps({name: at_best_batch_size(harness, job) for name, job in json.load(sys.stdin).items()}))
