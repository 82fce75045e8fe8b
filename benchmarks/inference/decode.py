"""Decoding at the 350M shape: 32-token prompts and 128 new tokens, beside Transformers and llama.cpp.

python -m benchmarks.inference.decode --formats float32 int8 --transformers PYTHON --llama_cpp PYTHON

Each PYTHON is an interpreter that has that peer; see `decode_peers.py`.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numba
import numpy as np

import pangu_jax
from benchmarks.inference import decode_peers
from benchmarks.inference.decode_models import random_model
from pangu_jax.inference.api import LanguageModel
from pangu_jax.inference.batch import Batch
from pangu_jax.inference.loading import stored_bytes
from pangu_jax.inference.request import Settings


def our_rates(model: LanguageModel) -> dict[str, float]:
    (engine,) = model.engines

    def decode(prompts: np.ndarray, new: int) -> Iterator[None]:
        for prompt in prompts:
            engine.submit(model.new_request(prompt, Settings(max_tokens=new, temperature=0)))
        while engine.load:
            if engine.step():
                yield

    return decode_peers.measure(decode)


def uncached_seconds(model: LanguageModel) -> float:
    """One token by running a whole padded context through these same kernels, with one row of logits."""
    decoder, seconds = model.engines[0].decoder, []
    length, size = model.config.seq_len, decoder.max_tokens
    for _ in range(2):
        start = time.perf_counter()
        for stop in range(size, length + 1, size):
            places = np.arange(stop - size, stop)
            logits = decoder.step(
                Batch(places, places, places, [size - 1] * (stop == length), np.arange(stop), [stop] * stop)
            )
        jax.block_until_ready(logits)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def bandwidth(streams: int) -> float:
    """Bytes a second when each core only adds up so many streams of memory: the best of ten times 1 GiB."""

    @numba.njit(nogil=True)
    def add_up(part: np.ndarray) -> int:
        total = 0
        for at in range(part.shape[1]):
            for stream in range(streams):
                total += part[stream, at]
        return total

    cores, seconds = decode_peers.CORES, []
    parts = np.ones((cores, streams, 2**27 // (cores * streams)), np.int64)
    with ThreadPoolExecutor(cores) as threads:
        for _ in range(10):
            start = time.perf_counter()
            list(threads.map(add_up, parts))
            seconds.append(time.perf_counter() - start)
    return parts.nbytes / min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["float32", "int8"])
    parser.add_argument("--transformers", metavar="PYTHON", help="compared with float32")
    parser.add_argument("--llama_cpp", metavar="PYTHON", help="its Q8_0 is compared with int8")
    parser.add_argument("--uncached", action="store_true", help="also time a token without the cache")
    args = parser.parse_args()
    peers = {"float32": ("transformers", args.transformers), "int8": ("llama.cpp", args.llama_cpp)}
    print(
        f"memory bandwidth: {bandwidth(1) / 1e9:.1f} GB/s; with four streams a core, {bandwidth(4) / 1e9:.1f}"
    )
    for to in args.formats:
        stored = random_model("350m", to)
        model = pangu_jax.load(stored)
        ours, (peer, python), theirs = our_rates(model), peers.get(to, ("", None)), {}
        if python:
            theirs = json.loads(
                subprocess.check_output([python, decode_peers.__file__, peer]).splitlines()[-1]
            )
        for name, rate in ours.items():
            beside = f"; {peer} {theirs[name]:.1f}; {rate / theirs[name]:.2f}x" if name in theirs else ""
            print(f"{to}, {name}: {rate:.1f} tokens/s{beside}")
        mean, best = (
            stored_bytes(stored) * ours[name] / 1e9 for name in ("batch 1", "batch 1, fastest tenth")
        )
        print(
            f"{to}, batch 1: weights are read at {mean:.1f} GB/s; in the fastest tenth of steps, {best:.1f}"
        )
        if args.uncached:
            saving = uncached_seconds(model) * ours["batch 1"]
            print(f"{to}: a token costs {saving:.0f}x less than without the cache")
        del model


if __name__ == "__main__":
    main()
