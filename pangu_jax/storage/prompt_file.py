"""Learned prompt vectors: a small safetensors file, or a checkpoint, that names the model it was tuned on."""

import hashlib
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from etils import epath

from input_pipeline.io.errors import UserError
from input_pipeline.io.files import exists, identity
from input_pipeline.io.output import write_whole
from input_pipeline.readers.decoding import PathLike
from pangu_jax.model.prompt_vectors import VECTORS
from pangu_jax.storage.manifest import FORMAT_VERSION
from pangu_jax.storage.model_folder import MANIFEST, StoredModel, open_model, split_step
from pangu_jax.storage.run_folder import Base, RunFolder
from pangu_jax.storage.safetensors_file import read_metadata, read_tensors


class LearnedPrompt(NamedTuple):
    vectors: np.ndarray  # [P, D]
    base: Base


def open_prompted(location: PathLike) -> tuple[StoredModel, np.ndarray | None]:
    """A model and no vectors or, from a prompt's file or run, its base model and its vectors."""
    if not (prompt := _read_if_prompt(location)):
        return open_model(location), None
    try:
        model = open_model(prompt.base.location)
    except UserError as error:
        raise UserError(
            f"{location} needs the model that it was tuned on ({error}). "
            f"If that has moved, pass --model=ITS_PATH --prompt_vectors={location}"
        ) from None
    return model, _checked(prompt, model, location)


def vectors_for(model: StoredModel, location: PathLike) -> np.ndarray:
    if not (prompt := _read_if_prompt(location)):
        problem = (
            "not a prompt's file or run" if exists(split_step(location)[0]) else "no such file or folder"
        )
        raise UserError(f"{location}: {problem}; `tune --method=prompt` makes one")
    return _checked(prompt, model, location)


def write_prompt(path: epath.Path, prompt: LearnedPrompt) -> None:
    metadata = {"format_version": str(FORMAT_VERSION), **prompt.base._asdict()}
    write_whole(path, safetensors.numpy.save({VECTORS: prompt.vectors}, metadata))


def base_of(model: StoredModel, location: PathLike) -> Base:
    """With the step written out, since a run's newest checkpoint changes."""
    folder, step = split_step(location)
    if step is None and not (folder / MANIFEST).exists():
        step = RunFolder(folder).checkpoints.open().step
    return Base(identity(folder) + ("" if step is None else f"@{step}"), fingerprint(model))


def open_base(base: Base, moved_to: PathLike | None) -> tuple[StoredModel, Base]:
    """For a prompt tuning run that goes on."""
    location = moved_to or base.location
    if (found := base_of(model := open_model(location), location)).fingerprint != base.fingerprint:
        raise UserError(f"the run was tuned on other weights than {location} has now; pass those as --model")
    return model, found


def fingerprint(model: StoredModel) -> str:
    """Of a few biases and norms: training moves them, `compress` keeps them, and they are quick to read."""
    digest = hashlib.sha256(
        repr([model.config.vocab_size, model.tokenizer and model.tokenizer.hash]).encode()
    )
    for name in sorted(model.weights):
        if name.startswith("final_norm.") or name.endswith(".ffn_down.bias"):
            digest.update(np.asarray(model.weights[name]).astype("<f4").tobytes())
    return digest.hexdigest()


def _read_if_prompt(location: PathLike) -> LearnedPrompt | None:
    path, step = split_step(location)
    if exists(path) and not path.is_dir() and path.suffix == ".safetensors":
        return _read_file(path)
    if (run := RunFolder(path)).exists() and (base := run.read().frozen_base):
        return LearnedPrompt(np.asarray(run.checkpoints.open(step).tensor(f"weights.{VECTORS}")), base)
    return None


def _read_file(path: epath.Path) -> LearnedPrompt:
    tensors, metadata = read_tensors(path), read_metadata(path)
    try:
        if int(metadata["format_version"]) > FORMAT_VERSION:
            raise UserError(f"{path} has format version {metadata['format_version']}; upgrade pangu-jax")
        return LearnedPrompt(np.asarray(tensors[VECTORS]), Base(*(metadata[name] for name in Base._fields)))
    except (KeyError, ValueError, TypeError):
        raise UserError(f"{path} holds no prompt vectors, or is damaged") from None


def _checked(prompt: LearnedPrompt, model: StoredModel, location: PathLike) -> np.ndarray:
    if prompt.base.fingerprint != fingerprint(model):
        raise UserError(f"{location} was tuned on other weights: those that were at {prompt.base.location}")
    vectors, shape = prompt.vectors, model.config
    if vectors.shape[1:] != (shape.hidden_size,) or len(vectors) >= shape.seq_len - 1:
        raise UserError(f"{location} is damaged: its vectors have shape {vectors.shape}")
    return vectors.astype(np.float32)
