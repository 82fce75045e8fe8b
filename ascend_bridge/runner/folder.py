"""What an export holds and where, and which of its checkpoints are whole."""

import dataclasses
import itertools
import json
import logging
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
CHECKSUM = "crc32"  # in the metadata of the rank files that the runner saves
INFERENCE_PLAN, INFERENCE_CHECK = "inference.json", "self_check/inference.npz"
TOKENIZER = "tokenizer.model"
WEIGHTS = "weights.safetensors"  # only in an export for inference, which has no checkpoints

logger = logging.getLogger(__name__)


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
        return self._numbered(f"step_*/{PROGRESS}")

    def progress(self, step: int) -> Progress:
        try:
            return from_json(Progress, json.loads((self.path_of(step) / PROGRESS).read_bytes()))
        except (ValueError, TypeError) as error:
            raise RunnerError(f"{self.path_of(step) / PROGRESS} is damaged ({error})") from None

    def commit(self, progress: Progress) -> None:
        write_whole(self.path_of(progress.step) / PROGRESS, json.dumps(dataclasses.asdict(progress)))

    def set_aside(self, step: int) -> Path:
        """Renames a damaged checkpoint, so that it is neither resumed nor pruned."""
        path = self.path_of(step)
        names = (f"{path.name}.damaged{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
        return path.rename(next(new for new in map(path.with_name, names) if not new.exists()))

    def prune(self, keep: int) -> None:
        """Keeps the newest, and the best by validation loss. What cannot be read or removed only warns."""
        committed, losses = self.steps(), {}
        for step in committed:
            try:
                losses[step] = self.progress(step).validation_loss
            except (RunnerError, OSError) as error:
                logger.warning("warning: %s, so that checkpoint is not pruned", error)
        _, best = min(((loss, step) for step, loss in losses.items() if loss is not None), default=(0, None))
        unfinished = [n for n in self._numbered("step_*") if n not in committed and n < committed[-1]]
        for step in {*list(losses)[:-keep], *unfinished} - {best}:
            try:
                (self.path_of(step) / PROGRESS).unlink(missing_ok=True)  # first, so that half never counts
                shutil.rmtree(self.path_of(step))
            except OSError as error:
                logger.warning("warning: step %d is not pruned (%s)", step, error)

    def _numbered(self, pattern: str) -> list[int]:
        paths = self.export.glob(f"checkpoints/{pattern}")
        matches = (re.search(rf"/step_(\d+)(/{PROGRESS})?$", str(path)) for path in paths)
        return sorted(int(match[1]) for match in matches if match)


def checksum(names: Iterable[str], read: Callable[[str], Any]) -> str:
    """Of a rank file's tensors."""
    crc = 0
    for name in sorted(names):
        crc = zlib.crc32(read(name).ravel(), crc)
    return str(crc)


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
