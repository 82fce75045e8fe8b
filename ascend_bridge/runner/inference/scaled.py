"""Matmuls in float16 that cannot overflow, whatever the weights and activations are.

The first Ascend 910 has no bfloat16, and saturates silently. So activations stay in float32, and a matmul's
operands are scaled on the way in: each row of the left one to an absolute sum of 2**15, and the entries of
the right one to at most 1. No partial sum can then pass 2**15, half of float16's range. The scales are
multiplied back in float32.
"""

import math

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from ..layers import weight
from ..shape import ModelShape

ROW_SUM = 2.0**15
TINY = 1e-30  # the scale of a row of zeros
MASKED_SCORE = -1e38


def scaled_weight(matrix: np.ndarray, input_axis: int) -> tuple[np.ndarray, np.ndarray]:
    """A right operand, and a scale for each output. Powers of two add no rounding."""
    _, exponents = np.frexp(np.abs(matrix).max(input_axis, keepdims=True))
    scales = np.ldexp(np.float32(1), exponents)
    return matrix / scales, scales.reshape(-1)


class ScaledMatMul(nn.Cell):
    """From float32 to float32, through the type of the right operand, whose entries must be at most 1."""

    def __init__(self, matmul: ops.Primitive) -> None:
        super().__init__()
        self.matmul, self.row_sum = matmul, ops.ReduceSum(keep_dims=True)

    def construct(self, left: Tensor, right: Tensor) -> Tensor:
        scale = self.row_sum(ops.abs(left), -1) * (1 / ROW_SUM) + TINY
        return ops.cast(self.matmul(ops.cast(left / scale, right.dtype), right), ms.float32) * scale


class ScaledLinear(nn.Cell):
    def __init__(self, inputs: int, outputs: int, dtype: ms.Type) -> None:
        super().__init__()
        self.kernel = weight(inputs, outputs, dtype=dtype)
        self.kernel_scale, self.bias = weight(outputs), weight(outputs)
        self.matmul = ScaledMatMul(ops.MatMul())

    def construct(self, x: Tensor) -> Tensor:
        return self.matmul(x, self.kernel) * self.kernel_scale + self.bias


class ScaledWords(nn.Cell):
    """The tied word embedding, held once: a lookup on the way in, and a matmul on the way out."""

    def __init__(self, model: ModelShape) -> None:
        super().__init__()
        self.word_embedding_scale = weight(model.vocab_size)
        self.matmul = ScaledMatMul(ops.MatMul(transpose_b=True))

    def construct(self, table_VD: Tensor, ids_BT: Tensor) -> Tensor:
        ids_N = ids_BT.reshape(-1)
        scales_N1 = ops.gather(self.word_embedding_scale, ids_N, 0).reshape(-1, 1)
        return ops.cast(ops.gather(table_VD, ids_N, 0), ms.float32) * scales_N1

    def logits(self, x_ND: Tensor, table_VD: Tensor) -> Tensor:
        return self.matmul(x_ND, table_VD) * self.word_embedding_scale


class KVCache(nn.Cell):
    """One layer's keys or values, for each slot, with a scale for each head of each token."""

    def __init__(self, model: ModelShape, slots: int, dtype: ms.Type) -> None:
        super().__init__()
        shape = slots, model.num_heads, model.seq_len
        self.entries = weight(*shape, model.hidden_size // model.num_heads, dtype=dtype)
        self.scales = weight(*shape)
        self.write, self.row_max = ops.ScatterNdUpdate(), ops.ReduceMax(keep_dims=True)

    def construct(self, new_BTHK: Tensor, index_BTH3: Tensor, slots_B: Tensor) -> tuple[Tensor, Tensor]:
        """Stores the new tokens, and returns each row's entries [B, H, S, K] and scales [B, H, 1, S]."""
        scales_BTH1 = self.row_max(ops.abs(new_BTHK), -1) + TINY
        self.write(self.entries, index_BTH3, ops.cast(new_BTHK / scales_BTH1, self.entries.dtype))
        self.write(self.scales, index_BTH3, scales_BTH1.squeeze(-1))
        if slots_B.shape[0] == self.entries.shape[0]:  # every slot, in order: nothing need be copied
            return self.entries, self.scales.expand_dims(2)
        return ops.gather(self.entries, slots_B, 0), ops.gather(self.scales, slots_B, 0).expand_dims(2)


class CachedAttention(nn.Cell):
    """Attends to the KV cache. Each row of the batch is one sequence, and its segment id is its slot."""

    def __init__(self, model: ModelShape, slots: int, dtype: ms.Type) -> None:
        super().__init__()
        self.heads, self.head_size = model.num_heads, model.hidden_size // model.num_heads
        self.query_scale = 1 / math.sqrt(self.head_size)
        self.keys, self.values = KVCache(model, slots, dtype), KVCache(model, slots, dtype)
        self.head_ids = Tensor(np.arange(self.heads, dtype=np.int32))
        self.key_positions = Tensor(np.arange(model.seq_len, dtype=np.int32))
        self.scores = ScaledMatMul(ops.BatchMatMul(transpose_b=True))
        self.softmax, self.attend = ops.Softmax(-1), ScaledMatMul(ops.BatchMatMul())

    def construct(
        self, q: Tensor, k: Tensor, v: Tensor, positions_BT: Tensor, slots_BT: Tensor, _: Tensor
    ) -> Tensor:
        rows, length = positions_BT.shape
        by_head = rows, length, self.heads, self.head_size
        coordinates = slots_BT.expand_dims(-1), self.head_ids, positions_BT.expand_dims(-1)
        index_BTH3 = ops.stack([ops.broadcast_to(x, by_head[:3]) for x in coordinates], -1)
        k_BHSK, k_scales = self.keys(k.reshape(by_head), index_BTH3, slots_BT[:, 0])
        v_BHSK, v_scales = self.values(v.reshape(by_head), index_BTH3, slots_BT[:, 0])
        q_BHTK = (q * self.query_scale).reshape(by_head).transpose(0, 2, 1, 3)
        # Later positions hold padding, or what the slot's last sequence left.
        is_later_B1TS = self.key_positions > positions_BT.reshape(rows, 1, length, 1)
        scores_BHTS = ops.masked_fill(self.scores(q_BHTK, k_BHSK) * k_scales, is_later_B1TS, MASKED_SCORE)
        context_BHTK = self.attend(self.softmax(scores_BHTS) * v_scales, v_BHSK)
        return context_BHTK.transpose(0, 2, 1, 3).reshape(rows * length, -1)
