"""PyTorch's pickled weight files, read without running anything that they hold."""

import argparse
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from etils import epath

from input_pipeline.io.errors import StorageError, UserError
from input_pipeline.io.extras import require_extra
from input_pipeline.io.files import is_remote
from input_pipeline.io.storage import open_file
from input_pipeline.io.tensors import LazyTensor

LOSS_SCALERS = [f"megatron.fp16.loss_scaler.{name}" for name in ("DynamicLossScaler", "LossScaler")]


class _Inert:
    """Stands in for a trainer's object that we have no use for."""


def load(path: epath.Path) -> Mapping[str, Any]:
    """Tensors are mapped from a local file, not read, unless it is in the format from before PyTorch 1.6."""
    require_extra("torch", "torch")
    import torch

    # Megatron stores its flags, its loss scaler and NumPy's random state beside the weights.
    rebuild_array = np.empty(0).__reduce__()[0]
    plain_data: list[Any] = [argparse.Namespace, np.ndarray, np.dtype, np.dtypes.UInt32DType]
    plain_data += [(rebuild_array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]
    plain_data += [(_Inert, name) for name in LOSS_SCALERS]
    with open_file(path) as file, torch.serialization.safe_globals(plain_data):
        can_map = not is_remote(path) and zipfile.is_zipfile(path)
        try:
            content = torch.load(Path(path) if can_map else file, "cpu", weights_only=True, mmap=can_map)
        except (StorageError, MemoryError):
            raise
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL (\S+)", str(error))
            fault = (
                f"would run code ({named[1]}) if it were loaded" if named else "is not plain PyTorch weights"
            )
            raise UserError(f"{path} {fault}, so it is refused") from None
        except Exception as error:  # a damaged file fails in many ways
            cause = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
            raise UserError(f"{path} is truncated, damaged or not a PyTorch file ({cause})") from None
    if not isinstance(content, Mapping):
        raise UserError(f"{path} holds a {type(content).__name__}, not named weights")
    return content


def tensors_in(tree: Mapping[str, Any], source: object) -> dict[str, LazyTensor]:
    """Nested keys are joined with dots."""
    return {name: _lazy(name, value, source) for name, value in _leaves(tree, "")}


def to_torch(array: np.ndarray) -> Any:
    import torch

    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _leaves(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield from (
            _leaves(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(f"{prefix}{key}", value)]
        )


def _lazy(name: str, tensor: Any, source: object) -> LazyTensor:
    import torch

    if not isinstance(tensor, torch.Tensor):
        raise UserError(f"{source}: {name} is a {type(tensor).__name__}, not a tensor")
    is_bfloat16 = tensor.dtype == torch.bfloat16
    try:
        array = (
            tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
            if is_bfloat16
            else tensor.detach().numpy()
        )
    except TypeError:
        raise UserError(
            f"{source}: {name} is a tensor of a kind that is not supported ({tensor.dtype})"
        ) from None
    return LazyTensor(array.shape, array.dtype, lambda: array)
