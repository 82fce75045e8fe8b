"""Size and perplexity of a trained model in each format, on text that it was not trained on.

python -m benchmarks.inference.compress --model DIR --input FILE...
"""

import argparse
import tempfile

from pangu_jax.cli import main as command
from pangu_jax.quantization.rounding import FORMATS

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    args, flags = parser.parse_known_args()
    for to in args.formats:
        with tempfile.TemporaryDirectory() as out:
            print(to)
            command(["compress", f"--to={to}", f"--out={out}", *flags])
