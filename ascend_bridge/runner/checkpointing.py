"""Saving and resuming. All ranks call these functions together, and come to the same outcome."""

import logging
import os
import zlib
from collections.abc import Collection
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from .errors import RunnerError
from .folder import CHECKSUM, Checkpoints, checksum
from .trainer import Trainer

logger = logging.getLogger(__name__)


def save(trainer: Trainer, checkpoints: Checkpoints) -> None:
    cluster, step, fault = trainer.cluster, trainer.progress.step, None
    try:
        _write(checkpoints.rank_file(step, cluster.rank), trainer.arrays())
    except (OSError, SafetensorError) as error:
        fault = str(error)
    if not cluster.any(bool(fault)) and cluster.is_reporter:
        try:
            if all(checkpoints.rank_file(step, rank).exists() for rank in range(cluster.size)):
                checkpoints.commit(trainer.progress)
            else:
                fault = f"{checkpoints.export} must be on a file system that all hosts share"
        except OSError as error:
            fault = str(error)
    if cluster.any(bool(fault)):
        raise RunnerError(f"step {step} was not saved: {fault or 'see the log of the rank that failed'}")


def resume(trainer: Trainer, checkpoints: Checkpoints) -> bool:
    """Loads the newest checkpoint that is sound on every rank. Returns False if there is none to try.

    Damaged ones are set aside only once an older one has loaded: if all fail, the cause lies elsewhere.
    """
    cluster, steps, faults = trainer.cluster, checkpoints.steps(), {}
    if not cluster.all_equal(zlib.crc32(str(steps).encode())):
        raise RunnerError(f"the hosts see different checkpoints in {checkpoints.export}; they must share it")
    for step in reversed(steps):
        try:
            names = trainer.state if step else trainer.regions  # given weights come without moments
            arrays = _read(checkpoints.rank_file(step, cluster.rank), names)
            trainer.load(arrays, checkpoints.progress(step))
        except RunnerError as error:
            faults[step] = str(error)
            logger.warning("warning: %s", error)
        if not cluster.any(step in faults):
            for damaged in faults if cluster.is_reporter else ():
                logger.warning("warning: step %d is set aside as %s", damaged, checkpoints.set_aside(damaged))
            return True
        faults.setdefault(step, f"another rank cannot load step {step}")
    if faults:
        raise RunnerError(f"no checkpoint can be loaded: {faults[steps[-1]]}")
    return False


def _write(path: Path, arrays: dict[str, np.ndarray]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(arrays, path, {"format": "ms", CHECKSUM: checksum(arrays, arrays.get)})
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _read(path: Path, names: Collection[str]) -> dict[str, np.ndarray]:
    try:
        with safe_open(path, "numpy") as file:
            if odd := sorted(set(file.keys()) ^ set(names)):
                raise RunnerError(f"{path} {'lacks' if odd[0] in names else 'should not hold'} {odd[0]}")
            arrays = {name: file.get_tensor(name) for name in names}
            stored = (file.metadata() or {}).get(CHECKSUM)  # the files that `export` writes have none
    except (SafetensorError, FileNotFoundError) as error:
        raise RunnerError(f"{path} is missing or truncated ({error})") from None
    if stored and stored != checksum(arrays, arrays.get):
        raise RunnerError(f"{path} is damaged: its checksum differs")
    return arrays
