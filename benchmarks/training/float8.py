"""The validation loss of float8 beside bfloat16, on the same text, rows and first weights.

python -m benchmarks.training.float8 TEXT [--steps=N] [--seeds=0,1]
"""

import argparse
import json
import tempfile
from pathlib import Path

import pangu_jax

MODEL = {"num_layers": 4, "hidden_size": 128, "ffn_size": 512, "seq_len": 128, "vocab_size": 6000}


def validation_loss(text: str, steps: int, seed: int, dtype: str) -> float:
    train = {"steps": steps, "batch_size": 16, "seed": seed, "dtype": dtype, "eval_every": steps}
    fields = {f"model.{name}": x for name, x in MODEL.items()} | {
        f"train.{name}": x for name, x in train.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        pangu_jax.train(pangu_jax.load_config("tiny", fields | {"data.sources": text}), folder)
        return json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])["validation_loss"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", default="0,1")
    args = parser.parse_args()
    for seed in map(int, args.seeds.split(",")):
        wide, narrow = (
            validation_loss(args.text, args.steps, seed, dtype) for dtype in ("bfloat16", "float8")
        )
        print(f"seed {seed}: bfloat16 {wide:.4f}, float8 {narrow:.4f} ({narrow - wide:+.4f})", flush=True)
