"""The runner's command line. It loads neither NumPy nor MindSpore."""

import argparse
from pathlib import Path

JOBS = {
    "launch": "run `check` and then `train` on this host's chips, as launch.sh does",
    "check": "one rank of the self-check",
    "train": "one rank of training",
    "generate": "continue a prompt, or each record of a file",
    "score": "give the log-probability of each token of some text",
}
SAMPLING_FLAGS = {
    "max_tokens": (int, "at most this many new tokens, and no more than the context holds (default: 128)"),
    "temperature": (float, "0 is greedy (default: 1)"),
    "top_k": (int, "draw from this many likeliest tokens (default: all)"),
    "top_p": (float, "draw from the fewest likeliest tokens that have this probability (default: 1)"),
    "repetition_penalty": (float, "above 1, tokens that have occurred become less likely (default: 1)"),
    "seed": (int, "the same seed gives the same answer"),
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 -m runner", description="Run this in an export's folder.")
    choices = parser.add_subparsers(dest="job", required=True)
    jobs = {name: choices.add_parser(name, help=text, description=text) for name, text in JOBS.items()}
    for name in ("launch", "check", "train"):
        meaning = "save and stop; the schedule is unchanged"
        jobs[name].add_argument("--stop_at", type=int, metavar="STEP", help=meaning)

    generate, score = jobs["generate"], jobs["score"]
    source = generate.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT", help=r"the text to continue; \n is a line break")
    for place in (source, score):
        meaning, needed = "JSON lines of `text` or `ids`, or a text a line", place is score
        place.add_argument(
            "--input", action="extend", nargs="+", type=Path, required=needed, metavar="PATH", help=meaning
        )
    for name, (kind, meaning) in SAMPLING_FLAGS.items():
        generate.add_argument(f"--{name}", type=kind, metavar="N", help=meaning)
    generate.add_argument("--stop", action="append", default=[], metavar="TEXT", help="end here; may repeat")
    generate.add_argument("--json", action="store_true", help="print a JSON line a prompt")
    meaning = "answers decoded at once (default: 16, or as many as the chip holds)"
    generate.add_argument("--streams", type=_count, metavar="N", help=meaning)
    for job in (generate, score):
        job.add_argument("--step", type=int, help="of a training export's checkpoints (default: the newest)")
        meaning = "of the matmuls and the KV cache (default: float16)"
        job.add_argument("--dtype", choices=("float16", "float32"), default="float16", help=meaning)

    for job in jobs.values():
        job.add_argument("--device", choices=("Ascend", "CPU"), default="Ascend")
        job.add_argument("--untested_version", action="store_true", help="accept any version of MindSpore")
    return parser.parse_args()


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of 1 or more")
    return int(text)
