"""The model with a KV cache, compiled twice: to prefill one slot, and to decode a token in every slot."""

from collections.abc import Callable, Sequence

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn

from ..errors import RunnerError
from ..layers import weight
from ..layout import Shape
from ..model import DTYPES, PanGu, Parts
from ..plan import ForwardRecipe, ModelPlan, Parallel
from .plan import PREFILL_TOKENS, InferencePlan, is_scaled
from .scaled import CachedAttention, ScaledLinear, ScaledWords, scaled_weight


class DecodingParts(Parts):
    def __init__(self, plan: ModelPlan, slots: int, dtype: ms.Type) -> None:
        super().__init__(plan)
        self.slots, self.dtype = slots, dtype

    def linear(self, inputs: int, outputs: int, reduced_to: Shape | None = None) -> nn.Cell:
        return ScaledLinear(inputs, outputs, self.dtype)

    def attention(self, layer: int) -> nn.Cell:
        return CachedAttention(self.plan.model, self.slots, self.dtype)

    def word_embedding(self) -> tuple[Parameter, nn.Cell]:
        model = self.plan.model
        return weight(model.vocab_size, model.hidden_size, dtype=self.dtype), ScaledWords(model)


class DecodeStep(nn.Cell):
    def __init__(self, exported: InferencePlan, slots: int, dtype: ms.Type) -> None:
        super().__init__(auto_prefix=False)
        # Activations are float32: only the matmuls and the KV cache are in `dtype`.
        recipe = ForwardRecipe(
            dtype="float32", dropout=0, attention_dropout=0, seed=0, norm_epsilon=exported.norm_epsilon
        )
        plan = ModelPlan(fused_attention=False, model=exported.model, parallel=Parallel(), recipe=recipe)
        self.model = PanGu(plan, DecodingParts(plan, slots, dtype))

    def construct(
        self, ids: Tensor, targets: Tensor, positions: Tensor, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The logits [N, V], and the cross-entropy of each target."""
        x = self.model.hidden_states(ids, positions, slots, ids)  # there is no dropout, so any keys do
        logits = self.model.embed.words.logits(x, self.model.embed.word_embedding)
        return logits, self.model.head.losses(logits, targets)


class Decoder:
    """Each of the cache's `slots` holds one sequence, of up to the model's context."""

    def __init__(self, plan: InferencePlan, slots: int, dtype: str, chunk: int = PREFILL_TOKENS) -> None:
        self.model, self.slots, self.dtype = plan.model, slots, dtype
        self.chunk = min(chunk, plan.model.seq_len)
        with ms.nn.utils.no_init_parameters():
            self.graph = DecodeStep(plan, slots, DTYPES[dtype])

    def load(self, read: Callable[[str], np.ndarray]) -> None:
        parameters = {parameter.name: parameter for parameter in self.graph.get_parameters()}
        for name in self.model.parameters():
            values = np.asarray(read(name), np.float32)
            if not np.isfinite(values).all():
                raise RunnerError(
                    f"{name} is not finite: the weights are damaged, or their training diverged"
                )
            if is_scaled(name):
                values, scales = scaled_weight(values, input_axis=int(name == "word_embedding"))
                parameters[f"{name}_scale"].set_data(Tensor(scales))
            parameters[name].set_data(Tensor(values.astype(self.dtype) if is_scaled(name) else values))
        self.graph.init_parameters_data()

    def prefill(self, slot: int, ids: Sequence[int]) -> np.ndarray:
        """Puts `ids[:-1]` in the slot, and returns the log-probabilities of `ids[1:]`."""
        count, seq_len = max(len(ids) - 1, 0), self.model.seq_len
        padded, logprobs = np.pad(ids, (0, seq_len + 1 - len(ids))), np.zeros(seq_len, np.float32)
        for first in range(0, count, self.chunk):
            positions = min(first, seq_len - self.chunk) + np.arange(self.chunk)  # the last may overlap
            _, losses = self._run(padded[positions], padded[positions + 1], positions, [slot])
            logprobs[positions] = -losses.asnumpy().reshape(-1)
        return _finite(logprobs[:count])

    def decode(self, ids: Sequence[int], positions: Sequence[int]) -> np.ndarray:
        """Adds one token to every slot, and returns the logits that follow each."""
        logits, _ = self._run(ids, ids, positions, range(self.slots))
        return _finite(logits.asnumpy())

    def _run(self, *fields: Sequence[int] | np.ndarray) -> tuple[Tensor, Tensor]:
        by_row = np.broadcast_arrays(*(np.reshape(field, (len(fields[-1]), -1)) for field in fields))
        return self.graph(*(Tensor(np.ascontiguousarray(field, np.int32)) for field in by_row))


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise RunnerError("the model's logits are not finite: its weights are damaged")
    return values
