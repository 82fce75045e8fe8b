"""What an export holds and where, and which of its checkpoints are whole."""

import dataclasses
import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from .errors import RunnerError
from .records import from_json

PLAN = "run_plan.json"
LEARNING_RATES = "learning_rates.npy"
METRICS = "metrics.jsonl"
STRATEGY = "strategy"
DATA, DATA_INDEX, VALIDATION = "data", "data/sources.json", "data/validation.npz"
SELF_CHECK, CHECK_WEIGHTS, CHECK_ROWS, CHECK_EXPECTED = (
    "self_check",
    "weights.npz",
    "rows.npz",
    "expected.json",
)
PROGRESS = "progress.json"


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The training state that is not a tensor."""

    step: int = 0
    updates: int = 0  # fewer than the steps, once one was skipped
    loss_scale: float
    calm_steps: int = 0  # since the loss scale last changed
    validation_loss: float | None = None


@dataclass(frozen=True)
class Checkpoints:
    """`checkpoints/step_N/rank_R/state.safetensors`. A step counts once its `progress.json` is there."""

    export: Path

    def path_of(self, step: int) -> Path:
        return self.export / "checkpoints" / f"step_{step}"

    def rank_file(self, step: int, rank: int) -> Path:
        return self.path_of(step) / f"rank_{rank}" / "state.safetensors"

    def steps(self) -> list[int]:
        markers = self.export.glob(f"checkpoints/step_*/{PROGRESS}")
        numbers = (marker.parent.name.removeprefix("step_") for marker in markers)
        return sorted(int(number) for number in numbers if number.isdecimal())

    def progress(self, step: int) -> Progress:
        try:
            return from_json(Progress, json.loads((self.path_of(step) / PROGRESS).read_bytes()))
        except (ValueError, TypeError) as error:
            raise RunnerError(f"{self.path_of(step) / PROGRESS} is damaged ({error})") from None

    def commit(self, progress: Progress) -> None:
        write_whole(self.path_of(progress.step) / PROGRESS, json.dumps(dataclasses.asdict(progress)))

    def prune(self, keep: int) -> None:
        """Keeps the newest, and the best by validation loss."""
        steps = self.steps()
        measured = [
            (loss, step) for step in steps if (loss := self.progress(step).validation_loss) is not None
        ]
        _, best = min(measured, default=(0, None))
        for step in steps[:-keep]:
            if step != best:
                (self.path_of(step) / PROGRESS).unlink()  # first, so that half of one never counts
                shutil.rmtree(self.path_of(step))


def metrics_up_to(text: str, step: int) -> str:
    """Without the steps that will be run again, and without a last line that a crash cut short."""
    numbered = (re.fullmatch(r'\{"step": (\d+),.*\}', line) for line in text.splitlines())
    return "".join(f"{line[0]}\n" for line in numbered if line and int(line[1]) <= step)


def write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.partial")
    with draft.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
