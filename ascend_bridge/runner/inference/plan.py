"""What inference needs to know of an exported model, and how much of a chip it takes."""

import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path

from ..errors import RunnerError
from ..records import from_json
from ..shape import ModelShape

GIB = 2**30
BYTES = {"float16": 2, "float32": 4}
PREFILL_TOKENS = 256  # about where a chip's matmuls take as long as reading their weights
RESERVED_BYTES = 2 * GIB  # for activations, and the kernels' workspace
DEFAULT_STREAMS = 16


def is_scaled(name: str) -> bool:
    """Whether the tensor goes into a matmul, and so is held in the narrow type with scales."""
    return name.endswith(".kernel") or name == "word_embedding"


@dataclass(frozen=True, kw_only=True)
class InferencePlan:
    hardware: str
    memory_gib: float  # of one chip
    model: ModelShape
    norm_epsilon: float
    end_id: int | None
    segments_words: bool  # the released tokenizer runs jieba before SentencePiece

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2) + "\n"

    @classmethod
    def read(cls, path: Path) -> "InferencePlan":
        try:
            return from_json(cls, json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise RunnerError(f"{path} is damaged ({error})") from None

    def bytes_needed(self, streams: int, dtype: str) -> int:
        model, narrow = self.model, BYTES[dtype]
        weights = sum(
            math.prod(shape) * narrow + 4 * max(shape) if is_scaled(name) else 4 * math.prod(shape)
            for name, shape in model.parameters().items()
        )
        cache_per_token = 2 * model.num_layers * (model.hidden_size * narrow + 4 * model.num_heads)
        return weights + streams * model.seq_len * cache_per_token + RESERVED_BYTES

    def streams_that_fit(self, dtype: str) -> int:
        fixed = self.bytes_needed(0, dtype)
        return max(int(self.memory_gib * GIB - fixed) // (self.bytes_needed(1, dtype) - fixed), 0)

    def too_large(self, streams: int, dtype: str) -> str:
        needed = self.bytes_needed(streams, dtype) / GIB
        return (
            f"the model in {dtype} needs {needed:.1f} GiB with a KV cache for {streams} at once, "
            f"and one {self.hardware} has {self.memory_gib:g}"
        )
