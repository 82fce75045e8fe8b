"""A run's checkpoints: which there are, what they hold, and which to keep.

A checkpoint is `checkpoints/STEP/`, and counts only once Orbax has put its commit file there. Its tensors
are `weights.NAME`, `first_moment.NAME`, `second_moment.NAME`, and the scalars `optimizer.count`,
`loss_scale.scale` and `loss_scale.calm_steps`.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etils import epath

from input_pipeline.io.errors import UserError
from input_pipeline.io.files import is_remote
from pangu_jax.storage.zarr_tensor import ZarrTensor

COMMIT_FILE = "commit_success.txt"


@dataclass(frozen=True)
class Checkpoint:
    path: epath.Path

    @property
    def step(self) -> int:
        return int(self.path.name)

    @property
    def validation_loss(self) -> float | None:
        return self._field("_CHECKPOINT_METADATA", "custom_metadata").get("validation_loss")

    def tensor(self, name: str) -> ZarrTensor:
        return ZarrTensor(self.path / name)

    def group(self, group: str) -> dict[str, ZarrTensor]:
        """The tensors `group.NAME`, by NAME."""
        leaves = self._field("_METADATA", "tree_metadata").values()
        try:
            names = [str(leaf["key_metadata"][0]["key"]) for leaf in leaves]
        except (LookupError, TypeError):
            raise UserError(f"{self.path / '_METADATA'} is damaged") from None
        prefix = f"{group}."
        return {name.removeprefix(prefix): self.tensor(name) for name in names if name.startswith(prefix)}

    def _field(self, file: str, name: str) -> dict[str, Any]:
        with suppress(ValueError, KeyError, TypeError):
            if isinstance(value := json.loads((self.path / file).read_bytes())[name], dict):
                return value
        raise UserError(f"{self.path / file} is damaged")


@dataclass(frozen=True)
class Checkpoints:
    path: epath.Path

    def steps(self) -> list[int]:
        return [step for step in self._begun() if (self.path_of(step) / COMMIT_FILE).exists()]

    def path_of(self, step: int) -> epath.Path:
        return self.path / str(step)

    def open(self, step: int | None = None) -> Checkpoint:
        """By default, the newest."""
        steps = self.steps()
        if not steps:
            raise UserError(f"{self.path.parent} has no checkpoint yet")
        if step is not None and step not in steps:
            raise UserError(f"{self.path.parent} has no checkpoint of step {step}; it has steps {steps}")
        return Checkpoint(self.path_of(steps[-1] if step is None else step))

    def remove_unfinished(self) -> list[int]:
        unfinished = sorted(set(self._begun()) - set(self.steps()))
        for step in unfinished:
            _remove(self.path_of(step))
        return unfinished

    def prune(self, keep: int) -> None:
        """Keeps the newest, and the best by validation loss."""
        steps = self.steps()
        losses = {step: Checkpoint(self.path_of(step)).validation_loss for step in steps}
        _, best = min(((loss, step) for step, loss in losses.items() if loss is not None), default=(0, None))
        for step in steps[:-keep]:
            if step != best:
                (self.path_of(step) / COMMIT_FILE).unlink()  # first, so that half of one never counts
                _remove(self.path_of(step))

    def set_aside_after(self, step: int) -> epath.Path | None:
        """Going back to `step` takes the later checkpoints out of the run, but does not destroy them."""
        if not (later := [other for other in self.steps() if other > step]):
            return None
        aside = self.path.with_name("set_aside")
        aside /= str(len(list(aside.iterdir())) + 1 if aside.exists() else 1)
        aside.mkdir(parents=True)
        for other in reversed(later):
            self.path_of(other).rename(aside / str(other))
        return aside

    def _begun(self) -> list[int]:
        folders = self.path.iterdir() if self.path.exists() else ()
        return sorted(int(folder.name) for folder in folders if folder.name.isdecimal())


def _remove(folder: epath.Path) -> None:
    if "COLAB_RELEASE_TAG" in os.environ and not is_remote(folder):
        # Google Drive keeps deleted files in its bin, where only empty ones take no room.
        for file in Path(folder).rglob("*"):
            if file.is_file() and not file.is_symlink() and file.stat().st_nlink == 1:
                file.write_bytes(b"")
    folder.rmtree()
