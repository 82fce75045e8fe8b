"""The training step beside Transformers' GPT-2 under torch.compile: tokens a second and peak memory.

    python benchmarks/training/train_step.py --shape=small --peer_python=PATH/bin/python

Both sides train the same shape with AdamW and clipping on random full rows, in processes of their own that
take turns step by step, so that a change in the machine's speed falls on both. Each row is one document,
which leaves our attention no document boundary to skip.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path

SHAPES = {  # layers, hidden, heads, rows
    "small": (6, 512, 8, 2),
    "350m": (24, 1024, 16, 2),
}
SEQ_LEN, VOCAB_SIZE = 1024, 40_000


def our_step(args: argparse.Namespace) -> Callable[[], float]:
    from pangu_jax.huge_pages import restart_with_huge_pages

    restart_with_huge_pages()  # as the train command does
    import jax
    import numpy as np

    from input_pipeline.dataset.rows import pack
    from pangu_jax import load_config
    from pangu_jax.runtime import use_compilation_cache
    from pangu_jax.training.run import trainer_for

    use_compilation_cache()
    layers, hidden, heads, batch = SHAPES[args.shape]
    sizes = {"num_layers": layers, "hidden_size": hidden, "ffn_size": 4 * hidden, "num_heads": heads}
    values = {f"model.{name}": size for name, size in (sizes | {"dropout": args.dropout}).items()}
    values |= {"train.batch_size": batch, "train.dtype": args.dtype, "optimizer.name": args.optimizer}
    trainer = trainer_for(load_config("350m", values))
    state = trainer.initial_state()
    windows = np.random.default_rng(0).integers(10, VOCAB_SIZE, (batch, SEQ_LEN + 1))
    rows = pack(list(windows), SEQ_LEN, end_id=9, pad_id=6)

    def step() -> float:
        nonlocal state
        state, metrics = jax.block_until_ready(trainer.step(state, rows, 1, 1e-4))
        return float(metrics.loss)

    return step


def peer_step(args: argparse.Namespace) -> Callable[[], float]:
    from benchmarks.training.gpt2_peer import gpt2  # before torch, for its huge pages

    import torch  # isort: skip

    layers, hidden, heads, batch = SHAPES[args.shape]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = gpt2(layers, hidden, heads, SEQ_LEN, VOCAB_SIZE, args.dropout).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    loss_of = torch.compile(lambda ids: model(input_ids=ids, labels=ids).loss)
    ids = torch.randint(10, VOCAB_SIZE, (batch, SEQ_LEN), device=device)

    def step() -> float:
        with torch.autocast(device, torch.bfloat16, enabled=args.peer_dtype == "bfloat16"):
            loss = loss_of(ids)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def serve(step: Callable[[], float]) -> None:
    """Takes one step for each line read, and answers with its seconds and the peak memory so far."""
    for _ in sys.stdin:
        start = time.perf_counter()
        step()
        print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, flush=True)


def compare(args: argparse.Namespace) -> None:
    commands = {
        "ours": [sys.executable, __file__, "--side=ours"],
        "peer": [args.peer_python, __file__, "--side=peer"],
    }
    if args.maxtext_python:
        commands["MaxText"] = [args.maxtext_python, Path(__file__).with_name("train_step_maxtext.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    sides = {side: subprocess.Popen([*command, *sys.argv[1:]], **pipes) for side, command in commands.items()}
    seconds: dict[str, list[float]] = {side: [] for side in sides}
    peak_kib = {}
    for _ in range(1 + args.steps):
        for side, process in sides.items():
            process.stdin.write("step\n")
            taken, peak_kib[side] = map(float, process.stdout.readline().split())
            seconds[side].append(taken)
    rates = {}
    for side, process in sides.items():
        process.communicate()
        first, *rest = seconds[side]
        rates[side] = SHAPES[args.shape][-1] * SEQ_LEN / statistics.median(rest)
        print(
            f"{side}: {rates[side]:,.1f} tokens/s, peak host memory {peak_kib[side] / 2**20:.2f} GiB, "
            f"first step {first:.1f} s, then {' '.join(f'{x:.2f}' for x in rest)}"
        )
    for side in list(sides)[1:]:
        speed, memory = rates["ours"] / rates[side], peak_kib["ours"] / peak_kib[side]
        print(f"against {side}: speed {speed:.2f}x, memory {memory:.2f}x")
    layers, hidden, _, _ = SHAPES[args.shape]
    flops = 6 * hidden * (layers * (12 * hidden + SEQ_LEN) + VOCAB_SIZE) * rates["ours"]  # causal half only
    for name, peak in matmul_peaks().items():
        print(f"ours does {flops / 1e9:.0f} GFLOP/s: {flops / peak:.0%} of the {name} peak, {peak / 1e9:.0f}")


def matmul_peaks(size: int = 3072) -> dict[str, float]:
    import jax
    import numpy as np

    from pangu_jax.kernels.cpu.int16_product import int16_product
    from pangu_jax.kernels.xla.matmul import plain_product

    x = jax.device_put(np.random.default_rng(0).random((size, size), np.float32), jax.devices("cpu")[0])
    peaks = {}
    for name, product in {"float32": plain_product, "int16": int16_product}.items():
        run = jax.jit(product, static_argnums=(2, 3))
        seconds = min(timeit.repeat(lambda run=run: run(x, x, 1, 0).block_until_ready(), number=1, repeat=5))
        peaks[f"CPU's {name} matmul"] = 2 * size**3 / seconds
    return peaks


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shape", choices=SHAPES, default="small")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--dropout", type=float, default=0.0, help="on both sides; the peer is fastest at 0")
    parser.add_argument("--dtype", help="ours (default: what training picks)")
    parser.add_argument("--optimizer", choices=["adamw", "muon"], default="adamw", help="ours")
    parser.add_argument("--peer_dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--peer_python", default=sys.executable, help="one with torch and transformers")
    parser.add_argument("--maxtext_python", help="one with MaxText, for a third side")
    parser.add_argument("--side", choices=["ours", "peer"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).parents[2]))
    if arguments.side:
        serve((our_step if arguments.side == "ours" else peer_step)(arguments))
    else:
        compare(arguments)
