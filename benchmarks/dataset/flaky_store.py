"""The share of time spent waiting for rows from an emulated S3 that adds 50 ms and fails one request in ten.

    python benchmarks/dataset/flaky_store.py --batch_size=8 --step_seconds=0.1

A step is a sleep. Each row is a request, as for a large source. The first batch is not counted.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from input_pipeline.dataset import prepared
from input_pipeline.dataset.training_data import open_training_data
from input_pipeline.io.object_store import client_for
from tests.input_pipeline.flaky_store import flaky
from tests.input_pipeline.object_stores import emulated_s3
from tests.input_pipeline.texts import made_up, write_texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--step_seconds", type=float, default=0.1)
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    prepared.FETCHED_WHOLE_BYTES = 0
    options = {"root": None, "validation": None, "tokenizer": None, "vocab_size": 1000}
    with tempfile.TemporaryDirectory() as scratch, emulated_s3() as s3, flaky(s3) as (store, faults):
        os.environ.update(store.env, PANGU_CACHE=scratch)
        open_training_data(str(write_texts(Path(scratch, "a.jsonl"), made_up(2000))), **options)
        (folder,) = Path(scratch, "prepared").iterdir()
        client_for(store.url).put(str(folder), f"{store.url}/data", recursive=True)
        data = open_training_data(f"{store.url}/data", **options)
        faults.requests.clear()
        batches = data.read_ahead(0, range(1, args.steps + 2), args.batch_size, 128)
        next(batches)
        time.sleep(2)  # the first step compiles
        waited, start = 0.0, time.perf_counter()
        for _ in range(args.steps):
            asked = time.perf_counter()
            next(batches)
            waited += time.perf_counter() - asked
            time.sleep(args.step_seconds)
        share, rows = waited / (time.perf_counter() - start), (args.steps + 1) * args.batch_size
        print(f"waiting for input: {share:.2%} of the time; {len(faults.requests) / rows:.2f} requests a row")


if __name__ == "__main__":
    main()
