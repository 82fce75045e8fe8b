"""Peak memory of `generate` on a model folder of a published shape, with random weights.

python -m benchmarks.inference.compress_memory --shape 2.6b --format int8
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.inference.decode_models import random_tensors
from pangu_jax import load_config
from pangu_jax.storage.model_folder import write_model

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="2.6b")
    parser.add_argument("--format", default="int8", choices=("int8", "int4"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, prompts = Path(scratch, "model"), Path(scratch, "prompts.jsonl")
        fields = {"tokenizer": None, "end_id": None, "pad_id": None, "quantization": {"format": args.format}}
        write_model(
            model, load_config(args.shape).model, random_tensors(args.shape, args.format).items(), **fields
        )
        prompts.write_text(f'{{"ids": {list(range(10, 42))}}}')
        flags = f"--model={model}", f"--input={prompts}", "--max_tokens=32", "--json"
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, Path(__file__).parents[2] / "main.py", "generate", *flags]
        )
        _, status, usage = os.wait4(process.pid, 0)
        print(f"peak {usage.ru_maxrss * 1024 / 1e9:.2f} GB, {time.perf_counter() - start:.0f} s with loading")
        sys.exit(os.waitstatus_to_exitcode(status))
