"""Time to the validation loss that Transformers' GPT-2 reaches under torch.compile with AdamW.

    python -m benchmarks.training.time_to_loss --out=SCRATCH --peer_python=PATH/bin/python

Each side picks its learning rate from three, in runs a quarter as long as the peer's. The second race takes
those rates to another shape and text. Finished runs are kept in `--out` and are not repeated.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.corpus.pages import DATA
from benchmarks.training.time_to_loss_run import SEQ_LEN, Run
from input_pipeline.dataset.training_data import open_training_data

VOCAB_SIZE, VALIDATION_ROWS, BATCH_SIZE = 8000, 128, 8
RATES = {"adamw": (2.5e-4, 5e-4, 1e-3), "ours": (2e-3, 4e-3, 8e-3)}
NAMES = {"adamw": "GPT-2, AdamW", "muon": "GPT-2, PyTorch's Muon", "ours": "pangu-jax"}


class Race(NamedTuple):
    name: str
    files: tuple[str, ...]
    shape: tuple[int, int, int]
    seconds: int  # the peer's
    seeds: int


MAIN = Race("news", ("news-*", "encyclopedia-*", "qa-*", "reviews-*"), (4, 256, 4), 1200, 2)
UNTUNED = Race("books", ("books-*",), (3, 384, 6), 300, 1)


def write_rows(race: Race, path: Path) -> None:
    """One pass over the text, so that no token is trained on twice."""
    files = sorted(str(file) for pattern in race.files for file in (DATA / "text").glob(pattern))
    data = open_training_data(
        ",".join(files), root=None, validation=None, tokenizer=None, vocab_size=VOCAB_SIZE
    )

    def windows(tokens: Any) -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view(tokens[: len(tokens)], SEQ_LEN + 1)[::SEQ_LEN]

    held = np.concatenate([windows(source.tokens) for source in data.validation])
    np.savez(
        path,
        training=np.concatenate([windows(source.tokens) for source in data.sources]).astype(np.int32),
        validation=held[np.linspace(0, len(held), VALIDATION_ROWS, endpoint=False, dtype=int)].astype(
            np.int32
        ),
        end_id=data.end_id,
        vocab=data.vocab_size,
    )


def result(args: Any, race: Race, side: str, rate: float, seconds: int, seed: int = 0) -> Any:
    rows, path = args.out / f"{race.name}.npz", args.out / f"{race.name}-{side}-{rate}-{seconds}s-{seed}.json"
    if not rows.exists():
        write_rows(race, rows)
    if not path.exists():
        run = Run(side, str(rows), race.shape, BATCH_SIZE, rate, seconds, seed)
        python = sys.executable if side == "ours" else args.peer_python
        command = [python, "-m", "benchmarks.training.time_to_loss_run", json.dumps(run._asdict()), path]
        subprocess.run(command, check=True)
    return json.loads(path.read_text())


def best_rate(args: Any, side: str) -> float:
    return min(RATES[side], key=lambda x: result(args, MAIN, side, x, MAIN.seconds // 4)["curve"][-1]["loss"])


def compare(args: Any, race: Race, rates: dict[str, float]) -> list[Any]:
    runs = []
    for seed in range(race.seeds):
        peer = result(args, race, "adamw", rates["adamw"], race.seconds, seed)
        target = peer["curve"][-1]["loss"]
        print(f"{race.name}, seed {seed}: the peer reaches {target:.3f}, start-up {peer['start_up']:.0f} s")
        runs.append(peer)
        for side in ("ours", "muon") if seed == 0 else ("ours",):
            # Both scale Muon's step to Adam's in the same way, so they share a rate.
            run = result(args, race, side, rates["ours"], race.seconds // 4, seed)
            runs.append(run)
            end = run["curve"][-1]
            line = (
                f"  {NAMES[side]}: {end['loss']:.3f} after {end['seconds']:.0f} s, {end['tokens']:,} tokens"
            )
            if end["loss"] <= target:
                seconds = next(point["seconds"] for point in run["curve"] if point["loss"] <= target)
                whole = (race.seconds + peer["start_up"]) / (seconds + run["start_up"])
                line += (
                    f"; there by {seconds:.0f} s: {race.seconds / seconds:.1f}x, {whole:.1f}x with start-up"
                )
            print(line, flush=True)
    return runs


def plot(races: dict[Race, list[Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (race, runs) in zip(figure.subplots(ncols=len(races)), races.items(), strict=True):
        for run in runs:
            points = [(point["seconds"] / 60, point["loss"]) for point in run["curve"]]
            label, colour = NAMES[run["side"]], f"C{list(NAMES).index(run['side'])}"
            axes.plot(*zip(*points, strict=True), ".-", color=colour, label=None if run["seed"] else label)
        title = f"{race.name}: {race.shape[0]} layers of {race.shape[1]}"
        axes.set(title=title, xlabel="minutes of one core", ylabel="validation loss", xlim=(0, None))
        axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--peer_python", default=sys.executable, help="one with torch and transformers")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    rates = {side: best_rate(args, side) for side in RATES}
    print(f"learning rates: {rates}")
    plot({race: compare(args, race, rates) for race in (MAIN, UNTUNED)}, args.out / "time_to_loss.svg")


if __name__ == "__main__":
    main()
