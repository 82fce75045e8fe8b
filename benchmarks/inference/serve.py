"""16 streaming clients through HTTP beside the bare engine, at the 350M shape.

python -m benchmarks.inference.serve --tokenizer FILE --format int8

The clients run in another process on the same cores. The tokenizer must have 40,000 tokens.
"""

import argparse
import asyncio
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import aiohttp
import numpy as np

CLIENTS, PROMPT, NEW = 16, 32, 128


def clients_rate(url: str, prompts: list[list[int]], new: int) -> float:
    async def client(session: aiohttp.ClientSession, prompt: list[int]) -> int:
        body = {"prompt": prompt, "max_tokens": new, "temperature": 0, "stream": True}
        async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
            return sum([line.startswith(b"data: {") async for line in response.content])

    async def all_clients() -> int:
        async with aiohttp.ClientSession(url) as session:
            return sum(await asyncio.gather(*(client(session, prompt) for prompt in prompts)))

    start = time.perf_counter()
    return asyncio.run(all_clients()) / (time.perf_counter() - start)


async def main() -> None:
    import pangu_jax
    from benchmarks.inference.decode_models import random_model
    from input_pipeline.tokenizer.tokenizer import Tokenizer
    from pangu_jax.serving.server import listening

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--format", default="int8")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    model = pangu_jax.load(random_model("350m", args.format, Tokenizer.load(args.tokenizer)), streams=CLIENTS)
    model.engines[0].warm_up()
    random, loop = np.random.default_rng(0), asyncio.get_running_loop()

    def prompts() -> list[list[int]]:
        return random.integers(10, model.config.vocab_size, (CLIENTS, PROMPT)).tolist()

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as elsewhere:
        async with listening(model, "350m", "127.0.0.1", 0, None, 0) as url:
            await loop.run_in_executor(elsewhere, clients_rate, url, prompts()[:1], 2)
            for _ in range(args.rounds):
                start = time.perf_counter()
                model.generate(prompts(), max_tokens=NEW, temperature=0)
                bare = CLIENTS * NEW / (time.perf_counter() - start)
                served = await loop.run_in_executor(elsewhere, clients_rate, url, prompts(), NEW)
                print(f"bare engine {bare:.1f} tokens/s; through HTTP {served:.1f}; {served / bare:.1%}")


if __name__ == "__main__":
    asyncio.run(main())
