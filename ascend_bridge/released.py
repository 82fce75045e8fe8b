"""Checkpoints of the authors' 2021 code and of MindFormers: one whole file, or a folder of rank files."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from etils import epath

from ascend_bridge.ckpt import open_weights
from ascend_bridge.ranks import find_rank_files, gather
from ascend_bridge.strategy import read_strategy
from input_pipeline.io.errors import UserError
from input_pipeline.io.tensors import LazyTensor, listed, require_names

TABLE_FILES = {  # the release has its embeddings in files of their own
    f"backbone.{name}.embedding_table": f"{name}.npy"
    for name in ("word_embedding", "position_embedding", "top_query_embedding")
}
OPTIMIZER_STATES = {
    "adam_m", "adam_v", "moment1", "moment2", "exp_avg", "exp_avg_sq", "lamb_m", "lamb_v", "accu_grads",
}  # fmt: skip
KV_CACHE_SUFFIXES = (".key_past", ".value_past")  # saved as parameters by a model built with use_past


class Checkpoint(NamedTuple):
    weights: dict[str, LazyTensor]  # under MindSpore's names
    pipeline_stages: int | None  # only a strategy file tells


def read_checkpoint(source: epath.Path, strategy: epath.Path | None) -> Checkpoint:
    if source.is_dir():
        return _from_ranks(source, strategy)
    if strategy is not None:
        raise UserError(f"--strategy describes rank files, so --source must be their folder, not {source}")
    return Checkpoint(_weights_only(open_weights(source).tensors()), None)


def _from_ranks(folder: epath.Path, strategy_path: epath.Path | None) -> Checkpoint:
    if not find_rank_files(folder):
        raise UserError(
            f"{folder} holds no rank files (filerted_N.ckpt or rank_N/); for a single .ckpt, pass the file"
        )
    strategy_path = strategy_path or _strategy_beside(folder)
    strategy = read_strategy(strategy_path)
    tensors = _weights_only(gather(folder, strategy))
    for name, file_name in TABLE_FILES.items():
        places = [place / file_name for place in (folder, folder.parent, strategy_path.parent)]
        if path := next((place for place in places if place.exists()), None):
            table = _npy_table(path)
            if name in tensors and not np.array_equal(tensors[name].read(), table.read()):
                raise UserError(f"{path} differs from {name} in the rank files; move it away to use theirs")
            tensors[name] = table
        elif name in strategy and name not in tensors:
            raise UserError(f"{folder} lacks {file_name}, and its rank files do not hold {name}")
    # A whole missing block would otherwise pass for a shallower model.
    require_names(tensors.keys() & strategy.keys(), filter(_is_backbone, strategy), folder)
    return Checkpoint(tensors, 1 + max(placement.stage for placement in strategy.values()))


def _is_backbone(name: str) -> bool:
    return name.startswith("backbone.") and not name.endswith(KV_CACHE_SUFFIXES)


def _strategy_beside(folder: epath.Path) -> epath.Path:
    found = sorted(folder.glob("*strategy*"))
    if len(found) != 1:
        there = f"several ({listed(path.name for path in found)})" if found else "none"
        raise UserError(
            f"rank files need their strategy file, and {folder} has {there}; pass --strategy=FILE"
        )
    return found[0]


def _weights_only(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Without optimizer state, KV caches, or counters such as the step and the loss scale."""
    return {
        name: tensor
        for name, tensor in tensors.items()
        if not (name.partition(".")[0] in OPTIMIZER_STATES or name.endswith(KV_CACHE_SUFFIXES))
        and (_is_backbone(name) or math.prod(tensor.shape) > 1)
    }


def _npy_table(path: epath.Path) -> LazyTensor:
    try:
        with path.open("rb") as file:
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            header = (
                np.lib.format.read_array_header_1_0
                if is_first_version
                else np.lib.format.read_array_header_2_0
            )
            shape, _, dtype = header(file)
            if file.tell() + math.prod(shape) * dtype.itemsize > path.stat().length:
                raise ValueError(f"it does not hold all of {list(shape)}")
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} is truncated or not a NumPy array ({error})") from None

    def read() -> np.ndarray:
        with path.open("rb") as file:
            return np.load(file, allow_pickle=False)

    return LazyTensor(shape, dtype, read)
