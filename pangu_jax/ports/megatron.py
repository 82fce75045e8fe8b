"""The layout of the authors' Megatron port: a folder `mp_rank_XX` for each tensor-parallel rank."""

import dataclasses
import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath
from tqdm import tqdm

from input_pipeline.io.errors import UserError
from input_pipeline.io.extras import require_extra
from input_pipeline.io.output import whole_folder
from input_pipeline.io.tensors import LazyTensor, listed, require_shapes
from input_pipeline.tokenizer.tokenizer import FILE_NAME, Tokenizer
from pangu_jax.config import ModelConfig
from pangu_jax.model.weights import stored_specs
from pangu_jax.ports import torch_files
from pangu_jax.ports.models import read_settings, with_settings, without_padding, write_settings
from pangu_jax.ports.naming import PUBLISHED_HEADS, Naming
from pangu_jax.storage.model_folder import StoredModel
from partitioning.plan import divisors
from partitioning.rules import AXIS_RULES, TENSOR

NAMING = Naming(
    port="Megatron's layout",
    tables={
        "word_embedding": "embedding.word_embeddings.weight",
        "position_embedding": "embedding.position_embeddings.weight",
        "query_embedding": "topQueryEmbedding.top_query_embeddings.weight",
    },
    final_norm="transformer.final_layernorm",
    layer="transformer.layers.{}",
    query_layer="transformer.topQueryLayer",
    parts={
        "attention_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "query": "attention.query",
        "key": "attention.key",
        "value": "attention.value",
        "attention_out": "attention.dense",
        "ffn_up": "mlp.dense_h_to_4h",
        "ffn_down": "mlp.dense_4h_to_h",
    },
)
TRACKER, RANK_FILE = "latest_checkpointed_iteration.txt", "model_optim_rng.pt"
SETTINGS = "pangu.json"  # what Megatron takes as flags
RELEASED_VOCAB_SIZE = 40_000
PADDING_PER_RANK = 128  # rows by which Megatron rounds up the word embedding, by default


def export_megatron(model: StoredModel, out: epath.Path, tensor: int) -> None:
    require_extra("torch", "torch")
    config = model.config
    if config.final_norm != "before_query":
        raise UserError(
            f"Megatron's layout has the final LayerNorm before the Query layer, so it cannot hold "
            f"final_norm={config.final_norm}; export it with --to=hf"
        )
    if tensor not in (options := divisors(config.num_heads, config.ffn_size)):
        raise UserError(
            f"parallel.tensor={tensor} must divide model.num_heads={config.num_heads} and "
            f"model.ffn_size={config.ffn_size}; choose one of {options}"
        )
    tensors = NAMING.exported(model)
    axes = _split_axes(config.num_layers)
    with whole_folder(out, TRACKER) as folder:
        _write_ranks(tensors, axes, [folder / "release" / f"mp_rank_{r:02d}" for r in range(tensor)])
        settings = {"tensor": tensor, "end_id": model.end_id, "pad_id": model.pad_id}
        write_settings(folder / SETTINGS, dataclasses.asdict(config) | settings)
        if model.tokenizer:
            (folder / FILE_NAME).write_bytes(model.tokenizer.model_bytes)
        (folder / TRACKER).write_text("release")


def read_megatron(source: epath.Path, num_heads: int | None, tokenizer: Tokenizer | None) -> StoredModel:
    """From the checkpoint folder, one iteration's folder, or the file of a model that is not split."""
    files = _rank_files(source)
    contents = [torch_files.load(file) for file in files]
    ranks = [_language_model(content, file) for content, file in zip(contents, files, strict=True)]
    beside = [place / SETTINGS for place in files[0].parents[:3]]
    settings = next((read_settings(path) for path in beside if path.exists()), {})
    flags = getattr(contents[0].get("args"), "__dict__", {})
    count = settings.get("tensor") or flags.get("model_parallel_size") or len(files)
    if count != len(files):
        raise UserError(f"{source} was saved by {count} ranks, but has files for {len(files)} (mp_rank_XX)")
    for rank, file in zip(ranks, files, strict=True):
        require_shapes(rank, {name: x.shape for name, x in ranks[0].items()}, file)
    axes = _split_axes(NAMING.count_layers(ranks[0]))
    tensors = {
        name: _joined(name, [rank[name] for rank in ranks], axes.get(name), files) for name in ranks[0]
    }
    stored_heads = settings.get("num_heads") or flags.get("num_attention_heads")
    model = NAMING.imported(
        tensors, source, final_norm="before_query", num_heads=num_heads, stored_heads=stored_heads
    )
    is_published = (model.config.num_layers, model.config.hidden_size) in PUBLISHED_HEADS
    presumed = RELEASED_VOCAB_SIZE if is_published else model.config.vocab_size
    vocab_size = settings.get("vocab_size") or (tokenizer.vocab_size if tokenizer else presumed)
    if type(vocab_size) is not int or vocab_size < 1:
        raise UserError(
            f"{source}: {SETTINGS} has vocab_size={vocab_size!r}, which is not a number of tokens"
        )
    model = without_padding(model, vocab_size, PADDING_PER_RANK * len(files))
    return with_settings(model, settings, settings.get("end_id"), settings.get("pad_id"))


def _split_axes(num_layers: int) -> dict[str, int]:
    """By Megatron's name, the axis that tensor parallelism splits. Other tensors are whole on each rank."""
    names = NAMING.names(num_layers)
    return {
        names[ours]: index
        for ours, spec in stored_specs(ModelConfig(num_layers=num_layers)).items()
        for index, axis in enumerate(spec.axes[::-1] if NAMING.is_transposed(ours) else spec.axes)
        if AXIS_RULES[axis] == TENSOR and ours in names
    }


def _write_ranks(tensors: Mapping[str, LazyTensor], axes: Mapping[str, int], folders: Sequence[Path]) -> None:
    """`torch.save` needs all of a rank's tensors at once, so they are staged in a memory-mapped file."""
    import torch

    with ExitStack() as stack:
        for folder in folders:
            folder.mkdir(parents=True)
        staged = [stack.enter_context(tempfile.TemporaryFile(dir=folder)) for folder in folders]
        places = {}
        for name, tensor in tqdm(tensors.items(), "exporting", unit=" tensors", disable=None, leave=False):
            start, pieces = staged[0].tell(), _pieces(tensor.read(), axes.get(name), len(folders))
            for file, piece in zip(staged, pieces, strict=True):
                file.write(np.ascontiguousarray(piece).view(np.uint8).data)
            places[name] = slice(start, staged[0].tell()), pieces[0].shape
        for folder, file in zip(folders, staged, strict=True):
            file.flush()
            mapped = np.memmap(file, mode="c")
            model: dict[str, Any] = {}
            for name, (span, shape) in places.items():
                # Only the embeddings are nested; the transformer is one flat state dict.
                *groups, key = name.split(".", 1 if name.startswith("transformer.") else 2)
                node = model
                for group in groups:
                    node = node.setdefault(group, {})
                node[key] = torch_files.to_torch(mapped[span].view(tensors[name].dtype).reshape(shape))
            torch.save({"iteration": 0, "model": {"language_model": model}}, folder / RANK_FILE)


def _pieces(whole: np.ndarray, axis: int | None, count: int) -> list[np.ndarray]:
    if axis is None:
        return [whole] * count
    if padding := -whole.shape[axis] % count:  # only ever the vocabulary
        whole = np.pad(whole, ((0, padding), (0, 0)))
    return np.split(whole, count, axis)


def _rank_files(source: epath.Path) -> list[epath.Path]:
    if not source.is_dir():
        if any(sibling != source.parent for sibling in source.parent.parent.glob("mp_rank_*")):
            raise UserError(f"{source} is one rank of several; pass --source={source.parent.parent}")
        return [source]
    if (source / TRACKER).exists():
        latest = (source / TRACKER).read_bytes().decode("utf-8-sig", "replace").strip()
        if not (latest.isascii() and latest.isalnum()):
            raise UserError(
                f"{source / TRACKER} is damaged: it should hold an iteration's number, or release"
            )
        source /= f"iter_{int(latest):07d}" if latest.isdecimal() else latest
    found = {int(m[1]) for path in source.iterdir() if (m := re.fullmatch(r"mp_rank_(\d\d+)", path.name))}
    files = [source / f"mp_rank_{rank:02d}" / RANK_FILE for rank in range(max(found, default=0) + 1)]
    if missing := [file for file in files if not file.exists()]:
        raise UserError(f"the Megatron checkpoint lacks {listed(missing)}")
    return files


def _language_model(content: Mapping[str, Any], file: epath.Path) -> dict[str, LazyTensor]:
    try:
        return torch_files.tensors_in(content["model"]["language_model"], file)
    except (KeyError, TypeError, IndexError, AttributeError):
        raise UserError(f"{file} is not a Megatron checkpoint: it has no model.language_model") from None


def _joined(
    name: str, pieces: Sequence[LazyTensor], axis: int | None, files: Sequence[epath.Path]
) -> LazyTensor:
    first = pieces[0]
    if axis is not None:
        shape = tuple(size * len(pieces) if i == axis else size for i, size in enumerate(first.shape))
        return LazyTensor(shape, first.dtype, lambda: np.concatenate([x.read() for x in pieces], axis))
    for piece, file in zip(pieces[1:], files[1:], strict=True):
        if not np.array_equal(piece.read(), first.read(), equal_nan=True):
            raise UserError(f"{name} should be the same on every rank, but differs in {files[0]} and {file}")
    return first
