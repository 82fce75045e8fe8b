"""Another framework's names for our weights. One table drives both import and export."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from input_pipeline.io.errors import UserError
from input_pipeline.io.tensors import LazyTensor, require_names, require_shapes
from pangu_jax.config import ModelConfig
from pangu_jax.config.overrides import override
from pangu_jax.model.weights import stored_shapes
from pangu_jax.ports.models import require_representable, weights_of
from pangu_jax.storage.model_folder import StoredModel

PUBLISHED_HEADS = {(32, 2560): 32, (40, 5120): 40, (64, 16384): 128}  # by layers and hidden size
FLOATS = ("float32", "float16", "bfloat16")


@dataclass(frozen=True, kw_only=True)
class Naming:
    port: str  # for messages
    tables: Mapping[str, str]
    final_norm: str
    layer: str  # a layer's prefix, with {} for its index
    query_layer: str | None = None  # where the Query layer is not numbered with the others
    parts: Mapping[str, str]  # of a layer
    norm_fields: tuple[str, str] = ("weight", "bias")
    stored_in_out: Collection[str] = ()  # kernels that are laid out as ours are; the rest are [out, in]

    def names(self, num_layers: int) -> dict[str, str]:
        """Their name for each of our weights."""
        norm = dict(zip(("scale", "bias"), self.norm_fields, strict=True))
        names = {**self.tables, **{f"final_norm.{a}": f"{self.final_norm}.{b}" for a, b in norm.items()}}
        for index in range(num_layers):
            prefix = (index == num_layers - 1 and self.query_layer) or self.layer.format(index)
            for part, theirs in self.parts.items():
                fields = norm if "norm" in part else {"kernel": "weight", "bias": "bias"}
                names |= {f"layers.{index}.{part}.{a}": f"{prefix}.{theirs}.{b}" for a, b in fields.items()}
        return names

    def is_transposed(self, ours: str) -> bool:
        return ours.endswith(".kernel") and ours.split(".")[-2] not in self.stored_in_out

    def count_layers(self, names: Collection[str]) -> int:
        pattern = re.compile(re.escape(self.layer).replace(r"\{\}", r"(\d{1,4})") + r"\.")
        numbered = max((int(match[1]) + 1 for match in map(pattern.match, names) if match), default=0)
        return max(numbered + bool(self.query_layer), 1)

    def exported(self, model: StoredModel) -> dict[str, LazyTensor]:
        names, weights = self.names(model.config.num_layers), weights_of(model)
        require_representable(model.config, self.port, names)
        return {theirs: self._laid_out(ours, weights[ours]) for ours, theirs in names.items()}

    def imported(
        self,
        tensors: Mapping[str, LazyTensor],
        source: object,
        *,
        final_norm: str,
        num_heads: int | None,
        stored_heads: int | None = None,
    ) -> StoredModel:
        """Reads the sizes from a few of `tensors`, and checks all against the model of those sizes."""
        num_layers = self.count_layers(tensors)
        names = self.names(num_layers)
        require_names(tensors, names.values(), source)
        for name, tensor in tensors.items():
            if not tensor.shape or tensor.dtype.name not in FLOATS:
                raise UserError(f"{source}: {name} is {tensor.dtype}{list(tensor.shape)}, not a weight")
        (vocab_size, *_), (seq_len, *_), (hidden_size, *_), (ffn_size, *_) = (
            tensors[names[name]].shape
            for name in ("word_embedding", "position_embedding", "final_norm.scale", "layers.0.ffn_up.bias")
        )
        config = ModelConfig(
            num_layers=num_layers,
            hidden_size=hidden_size,
            ffn_size=ffn_size,
            num_heads=_head_count(num_layers, hidden_size, num_heads, stored_heads),
            seq_len=seq_len,
            vocab_size=vocab_size,
        )
        config = override(config, {"final_norm": final_norm}, "model.")
        require_representable(config, self.port, names)
        shapes = {names[n]: s[::-1] if self.is_transposed(n) else s for n, s in stored_shapes(config).items()}
        require_shapes(tensors, shapes, source)
        weights = {ours: self._laid_out(ours, tensors[theirs]) for ours, theirs in names.items()}
        return StoredModel(config, tokenizer=None, end_id=None, pad_id=None, weights=weights)

    def _laid_out(self, ours: str, tensor: LazyTensor) -> LazyTensor:
        return tensor.transposed() if self.is_transposed(ours) else tensor


def _head_count(num_layers: int, hidden_size: int, flag: int | None, stored: int | None) -> int:
    """No tensor's shape holds the head count, and a wrong one gives garbage without an error."""
    model = f"{num_layers} layers of width {hidden_size}"
    known = stored or PUBLISHED_HEADS.get((num_layers, hidden_size))
    if stored is not None and type(stored) is not int:
        raise UserError(f"the checkpoint's head count, {stored!r}, must be written as a whole number")
    if known and flag not in (None, known):
        origin = "the checkpoint says that it" if stored else f"the published model with {model}"
        raise UserError(f"--num_heads={flag} is wrong: {origin} has {known} heads. Leave the flag out")
    heads = known or flag
    if heads is None:
        raise UserError(
            f"the weights do not hold the head count, and {model} is no published shape; pass --num_heads=N"
        )
    if heads < 1 or hidden_size % heads:
        given = "the checkpoint's head count " if stored else "--num_heads="
        raise UserError(f"{given}{heads!r} does not divide the hidden size, {hidden_size}")
    return heads
