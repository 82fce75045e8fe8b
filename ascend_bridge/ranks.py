"""Scattering whole tensors into rank files, and gathering them again."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from etils import epath
from tqdm import tqdm

from ascend_bridge.ckpt import SUFFIXES, open_weights
from ascend_bridge.runner.folder import CHECKSUM, checksum
from ascend_bridge.runner.layout import Layout, Shape
from ascend_bridge.strategy import Placement, Strategy
from input_pipeline.io.errors import UserError
from input_pipeline.io.tensor_file import SafetensorsWriter, TensorFile
from input_pipeline.io.tensors import LazyTensor, listed, require_names


def scatter(tensors: Mapping[str, LazyTensor], strategy: Strategy, path_of: Callable[[int], Path]) -> None:
    """Write each rank's shards. One whole tensor is in memory at a time."""
    declared: defaultdict[range, dict[str, tuple[Shape, np.dtype]]] = defaultdict(dict)
    for name, tensor in tensors.items():
        placement = strategy[name]
        declared[placement.ranks][name] = (placement.layout.shard_shape(tensor.shape), tensor.dtype)
    writers = {
        rank: SafetensorsWriter(path_of(rank), shards, {"format": "ms"})
        for ranks, shards in declared.items()
        for rank in ranks
    }
    for name, tensor in tqdm(tensors.items(), "writing ranks", unit=" tensors", disable=None, leave=False):
        whole = tensor.read()
        for rank in strategy[name].ranks:
            writers[rank].append(name, whole[strategy[name].layout.region(whole.shape, rank)])


def gather(folder: epath.Path, strategy: Strategy) -> dict[str, LazyTensor]:
    """The whole tensors that the rank files in `folder` hold. Every file is checked first."""
    paths = _rank_paths(folder, count=max(placement.ranks.stop for placement in strategy.values()))
    files = list(map(_checked, tqdm(paths, "checking ranks", unit=" files", disable=None, leave=False)))
    held = set().union(*(file.entries for file in files))
    if unplaced := sorted(name for name in held - strategy.keys() if not _is_scalar(name, files)):
        raise UserError(f"the strategy file has no layout for {listed(unplaced)}, found in {folder}")
    placed = {name: placement for name, placement in strategy.items() if name in held}
    for ranks in {placement.ranks for placement in placed.values()}:
        due = {name for name, placement in placed.items() if placement.ranks == ranks}
        for rank in ranks:
            require_names(files[rank].entries.keys() & due, due, files[rank].path)
    return {name: _joined(name, placement, files) for name, placement in placed.items()}


def find_rank_files(folder: epath.Path) -> dict[int, epath.Path]:
    """Files named `<anything>_N.ckpt`, or the one weight file in each folder `rank_N`."""
    found: defaultdict[int, list[epath.Path]] = defaultdict(list)
    for path in sorted(folder.iterdir()):
        if match := re.fullmatch(r"rank_(\d+)", path.name):
            found[int(match[1])] += [file for file in path.iterdir() if file.suffix in SUFFIXES]
        elif path.suffix in SUFFIXES and (match := re.fullmatch(r"[^.].*_(\d+)", path.stem)):
            found[int(match[1])].append(path)
    for rank, paths in found.items():
        if len(paths) > 1:
            raise UserError(f"rank {rank} has several weight files ({listed(paths)}); keep one of them")
    return {rank: paths[0] for rank, paths in found.items() if paths}


def _rank_paths(folder: epath.Path, count: int) -> list[epath.Path]:
    found = find_rank_files(folder)
    if missing := [f"rank {rank}" for rank in range(count) if rank not in found]:
        raise UserError(f"{folder} has no file for {listed(missing)}; the strategy has {count} ranks")
    if extra := [path for rank, path in sorted(found.items()) if rank >= count]:
        raise UserError(f"the strategy has {count} ranks, so it does not describe {listed(extra)}")
    return [found[rank] for rank in range(count)]


def _checked(path: epath.Path) -> TensorFile:
    file = open_weights(path)
    if CHECKSUM in file.metadata and file.metadata[CHECKSUM] != checksum(file.entries, file.read):
        raise UserError(f"{path} is damaged: its checksum differs; copy it again, or import an earlier @STEP")
    return file


def _is_scalar(name: str, files: Sequence[TensorFile]) -> bool:
    """Trainers add counters, such as the step and the loss scale, that have no layout."""
    return all(file.entries[name].shape in ((), (1,)) for file in files if name in file.entries)


def _joined(name: str, placement: Placement, files: Sequence[TensorFile]) -> LazyTensor:
    layout, holders = placement.layout, files[placement.ranks.start : placement.ranks.stop]
    shard = holders[0].entries[name]
    for file in holders:
        entry = file.entries[name]
        if entry.shape != shard.shape or entry.dtype != shard.dtype:
            raise UserError(
                f"{name} is {entry.dtype}{list(entry.shape)} in {file.path}, "
                f"but {shard.dtype}{list(shard.shape)} in {holders[0].path}"
            )
    if len(shard.shape) != len(layout.tensor_map):
        raise UserError(f"{name} has shape {list(shard.shape)} in {holders[0].path}, unlike its layout")
    shape = tuple(size * cut for size, cut in zip(shard.shape, layout.cuts, strict=True))
    return LazyTensor(shape, shard.dtype, partial(_read_whole, name, shape, layout, holders))


def _read_whole(name: str, shape: Shape, layout: Layout, holders: Sequence[TensorFile]) -> np.ndarray:
    whole = np.empty(shape, holders[0].entries[name].dtype)
    for rank, region in layout.distinct_regions(shape):
        holders[rank].read_into(name, whole[region] if region else whole)
    return whole
