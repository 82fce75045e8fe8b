"""Between our model folders and the plain, lazily read weights that the converters work on."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath
from tqdm import tqdm

from ascend_bridge.naming import Weights
from ascend_bridge.runner.shape import ModelShape
from ascend_bridge.tensors import LazyTensor
from input_pipeline.io.errors import UserError
from input_pipeline.tokenizer.tokenizer import FILE_NAME, Tokenizer
from pangu_jax.config import ModelConfig
from pangu_jax.config.overrides import override
from pangu_jax.storage.model_folder import StoredModel, write_model

DROPOUTS: tuple[str, ...] = ("dropout", "attention_dropout")


@dataclass(frozen=True)
class Imported:
    """Weights, and whatever else their source says about them."""

    weights: Weights
    end_id: int | None = None
    pad_id: int | None = None
    dropouts: Mapping[str, float] = field(default_factory=dict)  # by config field


def lazy(stored: Any) -> LazyTensor:
    return LazyTensor(tuple(stored.shape), np.dtype(stored.dtype), partial(np.asarray, stored))


def weights_of(model: StoredModel) -> Weights:
    if model.quantization is not None:
        raise UserError("a quantised model cannot be exported; export the model that it was compressed from")
    return Weights(
        ModelShape.of(model.config), {name: lazy(stored) for name, stored in model.weights.items()}
    )


def tokenizer_beside(source: epath.Path) -> Tokenizer | None:
    folder = source if source.is_dir() else source.parent
    files = (folder / name for name in (FILE_NAME, "vocab.model"))
    return next((Tokenizer.load(file) for file in files if file.exists()), None)


def write_imported(model: Imported, out: epath.Path, tokenizer: Tokenizer | None) -> ModelConfig:
    config = override(ModelConfig(), {**dataclasses.asdict(model.weights.shape), **model.dropouts}, "model.")
    if tokenizer and tokenizer.vocab_size != config.vocab_size:
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size:,} tokens, but the word embedding has "
            f"{config.vocab_size:,} rows; pass the --tokenizer that these weights were trained with"
        )
    end_id, pad_id = model.end_id, model.pad_id
    if tokenizer:
        end_id = tokenizer.end_id if end_id is None else end_id
        pad_id = tokenizer.pad_id if pad_id is None else pad_id
    for name, token in {"end": end_id, "padding": pad_id}.items():
        if token is not None and (type(token) is not int or token not in range(config.vocab_size)):
            raise UserError(f"the source's {name} token, {token!r}, is not one id of its vocabulary")
    tensors = tqdm(model.weights.tensors.items(), "importing", unit=" tensors", disable=None, leave=False)
    arrays = ((name, tensor.read()) for name, tensor in tensors)
    write_model(out, config, arrays, tokenizer=tokenizer, end_id=end_id, pad_id=pad_id)
    return config


def write_settings(path: Path, settings: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2) + "\n")


def read_settings(path: epath.Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object ({error})") from None
