"""How long a run waits for an object store that is slow, often fails, and once fails for a minute.

    python benchmarks/training/flaky_store.py --seconds=400

The data and the run folder are in an S3 emulator on loopback, behind a proxy that adds 50 ms to each request
and fails one in ten. A third of the way through it fails all of them. SIGTERM ends the run. It counts as
waiting whenever the training thread is in a request, waits for rows, or waits for a save.
"""

import argparse
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))


def train(url: str, save_seconds: float) -> None:
    """In the child. Prints when it began, each wait, and when it ended."""
    began, waits, depth = time.time(), [], [0]

    def timed(function: Callable[..., Any], kind: str) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **options: Any) -> Any:
            if threading.current_thread() is not threading.main_thread() or depth[0]:
                return function(*args, **options)
            start, depth[0] = time.time(), 1
            try:
                return function(*args, **options)
            finally:
                depth[0] = 0
                waits.append((kind, start, time.time()))

        return call

    import fsspec.asyn

    import pangu_jax
    from input_pipeline.dataset import prepared
    from input_pipeline.dataset.training_data import TrainingData
    from pangu_jax.storage.checkpoint_writer import CheckpointWriter
    from pangu_jax.training.stopping import StopRequest

    looking_ahead = StopRequest.looking_ahead

    def timed_batches(self: StopRequest, batches: Iterator[Any]) -> Iterator[Any]:
        return iter(timed(looking_ahead(self, batches).__next__, "rows"), None)

    prepared.FETCHED_WHOLE_BYTES = 0  # a request for each row, as with a data set of real size
    StopRequest.looking_ahead = timed_batches
    fsspec.asyn.sync = timed(fsspec.asyn.sync, "requests")
    TrainingData.validation_rows = timed(TrainingData.validation_rows, "rows")
    CheckpointWriter.wait = timed(CheckpointWriter.wait, "saves")
    CheckpointWriter.__exit__ = timed(CheckpointWriter.__exit__, "saves")
    threading.Thread.join = timed(threading.Thread.join, "requests")  # the lease's last write
    fields = {"data.sources": f"{url}/data", "train.checkpoint_minutes": save_seconds / 60}
    fields |= dict.fromkeys(["train.steps", "train.checkpoint_every", "train.eval_every"], 10**7)
    fields |= {"model.seq_len": 256, "model.hidden_size": 256, "model.ffn_size": 1024, "train.eval_rows": 24}
    steps = pangu_jax.train(pangu_jax.load_config("tiny", fields), f"{url}/run")
    print(json.dumps({"began": began, "ended": time.time(), "waits": waits, "steps": steps}))


def measure(args: argparse.Namespace, scratch: str) -> None:
    from tests.input_pipeline.flaky_store import flaky
    from tests.input_pipeline.object_stores import emulated_s3

    with emulated_s3() as sound, flaky(sound) as ((url, env), faults):
        common = os.environ | {"PANGU_CACHE": scratch}
        prepare = ["prepare", f"--input={args.input}", "--vocab_size=4000", f"--out={url}/data"]
        subprocess.run([sys.executable, ROOT / "main.py", *prepare], env=common | sound.env, check=True)
        command = [sys.executable, __file__, f"--child={url}", f"--save_seconds={args.save_seconds}"]
        with subprocess.Popen(command, env=common | env, stdout=subprocess.PIPE) as child:
            time.sleep(args.seconds / 3)
            faults.failure_rate, down = 1, time.time()
            time.sleep(60)
            faults.failure_rate, up = 0.1, time.time()
            time.sleep(args.seconds * 2 / 3)
            child.send_signal(signal.SIGTERM)
            run = json.loads(child.communicate()[0])
    total, waited = (
        run["ended"] - run["began"] - (up - down),
        dict.fromkeys(["requests", "rows", "saves"], 0.0),
    )
    for kind, start, end in run["waits"]:
        waited[kind] += end - start - max(0, min(end, up) - max(start, down))
    print(f"{run['steps']:,} steps and {len(faults.requests):,} requests; outside the outage, {total:.0f} s")
    parts = ", ".join(f"{kind} {seconds:.1f} s" for kind, seconds in waited.items())
    print(f"waiting, start-up and the last save included: {sum(waited.values()) / total:.2%} ({parts})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input", default=ROOT / "configs/sample.txt", help="text to train on")
    parser.add_argument("--seconds", type=float, default=400, help="of the run, outside the outage")
    parser.add_argument("--save_seconds", type=float, default=45, help="between checkpoints")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        train(args.child, args.save_seconds)
    else:
        with tempfile.TemporaryDirectory() as folder:
            measure(args, folder)
