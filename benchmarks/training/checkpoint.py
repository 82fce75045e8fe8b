"""Checkpoints: the time to save and restore one, and how many files it has.

    python benchmarks/training/checkpoint.py time --devices=1
    python benchmarks/training/checkpoint.py time --devices=8 --tree=OTHER_CHECKOUT
    python benchmarks/training/checkpoint.py count --config=200b --hardware=h100 --chips=2048

`time` takes the median of several saves of a state of random numbers, and of as many restores, which find
the files in the page cache. `--tree` measures another checkout's code. `count` writes, at its real size, the
share of the process that has most (AdamW, one chip a process), and counts every process as that one.
"""

import argparse
import os
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock


def files_in(folder: object) -> int:
    return sum(path.is_file() for path in Path(str(folder)).rglob("*"))


def measure_time(args: argparse.Namespace, folder: str) -> None:
    os.environ["JAX_NUM_CPU_DEVICES"] = str(args.devices)
    import jax
    import numpy as np

    from pangu_jax import load_config
    from pangu_jax.storage.checkpoint_writer import CheckpointWriter
    from pangu_jax.storage.run_folder import RunFolder
    from pangu_jax.training.run import trainer_for
    from pangu_jax.training.saved_state import from_checkpoint, to_tensors

    fields = {"model.num_layers": args.layers, "model.hidden_size": args.hidden, "model.num_heads": 8}
    fields |= {"model.ffn_size": 4 * args.hidden, "optimizer.name": "adamw", "train.batch_size": 16}
    if args.devices > 1:
        fields |= {"parallel.data": args.devices // 2, "parallel.tensor": 2, "parallel.optimizer_shard": True}
    trainer, checkpoints = trainer_for(load_config("tiny", fields)), RunFolder(folder).checkpoints
    rng, seconds = np.random.default_rng(0), {"stall": [], "save": [], "restore": [], "one tensor": []}
    values = jax.tree.map(lambda x: rng.random(x.shape, np.float32).astype(x.dtype), trainer.state_shapes)
    for step in range(1, args.repeats + 1):
        state = jax.block_until_ready(jax.device_put(values, trainer.state_shardings))
        with CheckpointWriter(checkpoints, keep=args.repeats) as writer:
            start = time.perf_counter()
            writer.save(step, to_tensors(trainer, state))
            seconds["stall"].append(time.perf_counter() - start)
            writer.wait()
            seconds["save"].append(time.perf_counter() - start)
        start = time.perf_counter()
        state = jax.block_until_ready(from_checkpoint(trainer, checkpoints.open()))
        seconds["restore"].append(time.perf_counter() - start)
        assert all(map(np.array_equal, jax.tree.leaves(state), jax.tree.leaves(values)))
        start = time.perf_counter()
        np.asarray(checkpoints.open().tensor("weights.final_norm.bias"))
        seconds["one tensor"].append(time.perf_counter() - start)
    size = sum(x.nbytes for x in jax.tree.leaves(values)) / 1e9
    times = ", ".join(f"{name} {statistics.median(x):.3f} s" for name, x in seconds.items())
    print(f"{size:.2f} GB on {args.devices} devices: {files_in(checkpoints.path_of(1)):,} files, {times}")


def count_objects(args: argparse.Namespace, folder: str) -> None:
    import jax
    import numpy as np
    from etils import epath

    from pangu_jax import load_config
    from pangu_jax.model.weights import weight_specs
    from pangu_jax.planning import plan_for_hardware
    from pangu_jax.storage.shard_writer import ShardWriter
    from partitioning.stacks import Blocks

    config = load_config(args.config)
    plan, tensors = plan_for_hardware(config, args.hardware, args.chips), {}
    for number, spec in enumerate(3 * jax.tree.leaves(weight_specs(config.model))):  # and two moments
        shard = spec.shard_shape(plan)
        block = shard[spec.stacked :]
        for layer in range(shard[0] if spec.stacked else 1):
            own = [(tuple(map(slice, block)), np.zeros(block, np.float32))]
            tensors[f"{number}.{layer}"] = Blocks(spec.shape[spec.stacked :], block, own)
    blocks, size = len(tensors), sum(x.own[0][1].nbytes for x in tensors.values()) / 1e9
    with mock.patch.object(jax, "process_count", lambda: args.chips):
        ShardWriter(epath.Path(folder), threading.Event()).write(tensors)
    total = files_in(folder) * args.chips + 5  # Orbax's three, and the merged manifest and index
    print(f"{plan}\n{blocks} blocks, {size:.2f} GB, {files_in(folder)} files a process; {total:,} in all")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("time", "count"))
    parser.add_argument("--tree", default=Path(__file__).parents[2])
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    for name, default in {"devices": 1, "layers": 12, "hidden": 512, "repeats": 5, "chips": 2048}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--config", default="200b")
    parser.add_argument("--hardware", default="h100")
    args = parser.parse_args()
    sys.path.insert(0, str(args.tree))
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        (measure_time if args.what == "time" else count_objects)(args, scratch)
