"""How long a run waits for an object store that is slow, often fails, and once fails for a minute.

    python benchmarks/training/flaky_store.py --seconds=900

The data and the run folder are in an S3 emulator on loopback, behind a proxy that adds 50 ms to each request
and fails one in ten. A third of the way through it fails all of them. SIGTERM ends the run. It counts as
waiting whenever the training thread is in a request, waits for rows, or waits for a save. The model is
tiny, and a sleep stands for the accelerator's step, so that the emulator has the processor.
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


def train(url: str, save_seconds: float, step_seconds: float) -> None:
    """In the child. Prints each wait, and when the run began, each step began, and the run ended."""
    moments, waits, depth = [time.time()], [], [0]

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
    import grain  # noqa: F401 (or its import would count as a wait for the first rows)

    import pangu_jax
    from input_pipeline.dataset import prepared
    from input_pipeline.dataset.training_data import TrainingData
    from pangu_jax.storage.checkpoint_writer import CheckpointWriter
    from pangu_jax.training.stopping import StopRequest

    looking_ahead = StopRequest.looking_ahead

    def timed_batches(self: StopRequest, batches: Iterator[Any]) -> Iterator[Any]:
        for rows in iter(timed(looking_ahead(self, batches).__next__, "rows"), None):
            moments.append(time.time())
            time.sleep(step_seconds)
            yield rows

    prepared.FETCHED_WHOLE_BYTES = 0  # a request for each row, as with a data set of real size
    StopRequest.looking_ahead = timed_batches
    fsspec.asyn.sync = timed(fsspec.asyn.sync, "requests")
    TrainingData.validation_rows = timed(TrainingData.validation_rows, "rows")
    CheckpointWriter.wait = timed(CheckpointWriter.wait, "saves")
    CheckpointWriter.__exit__ = timed(CheckpointWriter.__exit__, "saves")
    threading.Thread.join = timed(threading.Thread.join, "requests")  # the lease's last write
    fields = {"data.sources": f"{url}/data", "train.checkpoint_minutes": save_seconds / 60}
    fields |= dict.fromkeys(["train.steps", "train.checkpoint_every", "train.eval_every"], 10**7)
    fields |= {"model.hidden_size": 64, "model.ffn_size": 64, "train.batch_size": 8, "train.eval_rows": 16}
    pangu_jax.train(pangu_jax.load_config("tiny", fields), f"{url}/run")
    print(json.dumps({"moments": [*moments, time.time()], "waits": waits}))


def measure(args: argparse.Namespace, scratch: str) -> None:
    from tests.input_pipeline.flaky_store import flaky
    from tests.input_pipeline.object_stores import emulated_s3

    with emulated_s3() as sound, flaky(sound) as ((url, env), faults):
        common = os.environ | {"PANGU_CACHE": scratch}
        prepare = ["prepare", f"--input={args.input}", "--vocab_size=4000", f"--out={url}/data"]
        subprocess.run([sys.executable, ROOT / "main.py", *prepare], env=common | sound.env, check=True)
        command = [sys.executable, __file__, *sys.argv[1:], f"--child={url}"]
        with subprocess.Popen(command, env=common | env, stdout=subprocess.PIPE) as child:
            time.sleep(args.seconds / 3)
            faults.failure_rate, down = 1, time.time()
            time.sleep(60)
            faults.failure_rate, up = 0.1, time.time()
            time.sleep(args.seconds * 2 / 3)
            child.send_signal(signal.SIGTERM)
            run = json.loads(child.communicate()[0])
    moments = run["moments"]
    print(f"{len(moments) - 2:,} steps and {len(faults.requests):,} requests. Waiting, outside the outage:")

    def seconds_of(start: float, end: float) -> float:
        return max(0, end - start) - max(0, min(end, up) - max(start, down))

    spans = {"from the first step to the last": moments[1:-1], "with start-up and the last save": moments}
    for name, (first, *_, last) in spans.items():
        total, waited = seconds_of(first, last), dict.fromkeys(["requests", "rows", "saves"], 0.0)
        for kind, start, end in run["waits"]:
            waited[kind] += seconds_of(max(start, first), min(end, last))
        parts = ", ".join(f"{kind} {seconds:.1f} s" for kind, seconds in waited.items())
        print(f"{name}: {sum(waited.values()) / total:.2%} of {total:.0f} s ({parts})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input", default=ROOT / "configs/sample.txt", help="text to train on")
    parser.add_argument("--seconds", type=float, default=900, help="of the run, outside the outage")
    parser.add_argument("--save_seconds", type=float, default=45, help="between checkpoints")
    parser.add_argument("--step_seconds", type=float, default=0.5)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        train(args.child, args.save_seconds, args.step_seconds)
    else:
        with tempfile.TemporaryDirectory() as folder:
            measure(args, folder)
