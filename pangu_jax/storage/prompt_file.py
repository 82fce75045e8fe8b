"""Learned prompt vectors: a small safetensors file, or a checkpoint, that names the model it was tuned on."""

from typing import NamedTuple

import numpy as np
import safetensors.numpy
from etils import epath

from input_pipeline.io.errors import UserError
from input_pipeline.io.files import PathLike, exists, identity
from input_pipeline.io.output import write_whole
from input_pipeline.io.tensor_file import TensorFile
from pangu_jax.model.prompt_vectors import VECTORS
from pangu_jax.storage.base_model import find_base, fingerprint
from pangu_jax.storage.manifest import FORMAT_VERSION
from pangu_jax.storage.model_folder import StoredModel, open_model, split_step
from pangu_jax.storage.run_folder import Base, RunFolder


class LearnedPrompt(NamedTuple):
    vectors: np.ndarray  # [P, D]
    base: Base
    copies_of_base: tuple[str, ...] = ()  # where the tuning run keeps it


def open_prompted(location: PathLike) -> tuple[StoredModel, np.ndarray | None]:
    """A model and no vectors or, from a prompt's file or run, its base model and its vectors."""
    if not (prompt := _read_if_prompt(location)):
        return open_model(location), None
    try:
        model = find_base(prompt.base, [*prompt.copies_of_base, prompt.base.location])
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
    if (run := RunFolder(path.parent)).exists():  # the file may be taken out of its run folder
        metadata["copy"] = identity(run.base)
    write_whole(path, safetensors.numpy.save({VECTORS: prompt.vectors}, metadata))


def _read_if_prompt(location: PathLike) -> LearnedPrompt | None:
    path, step = split_step(location)
    if exists(path) and not path.is_dir() and path.suffix == ".safetensors":
        return _read_file(path)
    if (run := RunFolder(path)).exists() and (base := run.read().frozen_base):
        vectors = np.asarray(run.checkpoints.open(step).tensor(f"weights.{VECTORS}"))
        return LearnedPrompt(vectors, base, (str(run.base),))
    return None


def _read_file(path: epath.Path) -> LearnedPrompt:
    file = TensorFile(path)
    metadata = file.metadata
    try:
        if int(metadata["format_version"]) > FORMAT_VERSION:
            raise UserError(f"{path} has format version {metadata['format_version']}; upgrade pangu-jax")
        base = Base(*(metadata[name] for name in Base._fields))
        copies = [str(run.base)] if (run := RunFolder(path.parent)).exists() else []
        copies += [metadata["copy"]] if "copy" in metadata else []
        return LearnedPrompt(file.read(VECTORS), base, tuple(copies))
    except (KeyError, ValueError, TypeError):
        raise UserError(f"{path} holds no prompt vectors, or is damaged") from None


def _checked(prompt: LearnedPrompt, model: StoredModel, location: PathLike) -> np.ndarray:
    if prompt.base.fingerprint != fingerprint(model):
        raise UserError(
            f"{location} was tuned on other weights: those that were at {prompt.base.location}. "
            f"--model={location} runs it on those"
        )
    vectors, shape = prompt.vectors, model.config
    if vectors.shape[1:] != (shape.hidden_size,) or len(vectors) >= shape.seq_len - 1:
        raise UserError(f"{location} is damaged: its vectors have shape {vectors.shape}")
    return vectors.astype(np.float32)
