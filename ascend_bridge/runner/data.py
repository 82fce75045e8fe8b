"""The exported tokens, as the rows of any step. The export copies `rows.py` and `synthetic.py` here."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from . import folder
from .errors import RunnerError
from .plan import RunPlan
from .rows import Reading, Rows, Source, Tokens, training_rows
from .synthetic import SyntheticTokens


class Data:
    def __init__(self, export: Path, plan: RunPlan) -> None:
        self.export, self.plan = export, plan
        index = json.loads((export / folder.DATA_INDEX).read_text())
        self.end_id = index["end_id"]
        self.sources = [
            Source(self._tokens(source["file"]), source["weight"], [Reading(*x) for x in source["history"]])
            for source in index["sources"]
        ]

    def rows(self, step: int) -> Rows:
        recipe = self.plan.recipe
        return training_rows(
            self.sources,
            seed=recipe.seed,
            step=step,
            batch_size=recipe.batch_size,
            seq_len=self.plan.model.seq_len,
            end_id=self.end_id,
        )

    def validation_batches(self) -> Iterator[Rows]:
        """The last is filled up with rows that weigh nothing."""
        rows, size = read_rows(self.export / folder.VALIDATION), self.plan.recipe.batch_size
        padding = ((0, -len(rows.ids) % size), (0, 0))
        padded = [np.pad(field, padding) for field in rows]
        for start in range(0, len(rows.ids), size):
            yield Rows(*(field[start : start + size] for field in padded))

    def _tokens(self, file: str | None) -> Tokens:
        if file is None:
            return SyntheticTokens(self.plan.model.vocab_size, self.end_id)
        try:
            return np.load(self.export / file, mmap_mode="r")
        except (ValueError, EOFError):
            raise RunnerError(f"{self.export / file} is truncated; copy the export again") from None


def read_rows(path: Path) -> Rows:
    with np.load(path) as stored:
        return Rows(*(stored[field] for field in Rows._fields))


def dropout_keys(plan: RunPlan, step: int) -> np.ndarray:
    """An odd number for each token; see `cells.Dropout`."""
    shape = plan.recipe.batch_size, plan.model.seq_len
    return np.random.default_rng((plan.recipe.seed, step)).integers(-(2**31), 2**31, shape, np.int32) | 1
