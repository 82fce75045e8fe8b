"""The model's building blocks. Each operator says how it splits its inputs over data × tensor.

Activations are [N, D], with N = B × T. Shapes in the code are those of the whole batch: MindSpore's compiler
shards them, and adds the collectives.
"""

import math
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import initializer
from mindspore.ops.operations.nn_ops import FlashAttentionScore

from .layout import Shape
from .plan import ModelPlan

MASKED_SCORE = -1e9


def shard(operator: Any, *inputs: Shape) -> Any:
    return operator.shard(inputs)


def weight(*shape: int, dtype: ms.Type = ms.float32) -> Parameter:
    """Allocated only after the compiler has sharded it. The trainer then fills in this rank's shard."""
    return Parameter(initializer("zeros", shape, dtype))


class Linear(nn.Cell):
    """Column-parallel; or row-parallel, with its partial sums `reduced_to` that sharding."""

    def __init__(self, plan: ModelPlan, inputs: int, outputs: int, reduced_to: Shape | None = None) -> None:
        super().__init__()
        data, tensor = plan.parallel.data, plan.parallel.tensor
        by_input, by_output = (tensor, 1) if reduced_to else (1, tensor)
        result = reduced_to or (data, tensor)
        self.kernel, self.bias = weight(inputs, outputs), weight(outputs)
        self.matmul = ops.MatMul().shard(((data, by_input), (by_input, by_output)), (result,))
        self.add = shard(ops.Add(), result, (by_output,))

    def construct(self, x: Tensor) -> Tensor:
        return self.add(self.matmul(x, ops.cast(self.kernel, x.dtype)), ops.cast(self.bias, x.dtype))


class Norm(nn.Cell):
    def __init__(self, plan: ModelPlan) -> None:
        super().__init__()
        self.scale, self.bias = weight(plan.model.hidden_size), weight(plan.model.hidden_size)
        self.norm = shard(ops.LayerNorm(1, 1, plan.recipe.norm_epsilon), (plan.parallel.data, 1), (1,), (1,))

    def construct(self, x: Tensor) -> Tensor:
        return ops.cast(self.norm(ops.cast(x, ms.float32), self.scale, self.bias)[0], x.dtype)


class Lookup(nn.Cell):
    def __init__(self, plan: ModelPlan, row_split: int = 1) -> None:
        super().__init__()
        self.gather = shard(ops.Gather(), (row_split, 1), (plan.parallel.data, 1))

    def construct(self, table_VD: Tensor, ids_BT: Tensor) -> Tensor:
        return self.gather(table_VD, ids_BT, 0).reshape(-1, table_VD.shape[1])


class Dropout(nn.Cell):
    """Multiply-shift hashing of a token's key with a constant for each feature of this site.

    MindSpore's own masks depend on the plan and repeat after a resume. These depend only on the seed, step,
    row and site. A key of 0 turns dropout off, so validation runs in the training graph.
    """

    def __init__(self, rate: float, seed: tuple[int, ...], features: Shape, splits: Shape) -> None:
        super().__init__()
        self.rate = rate
        if not rate:
            return
        odd = np.random.default_rng(seed).integers(-(2**31), 2**31, features, np.int32) | 1
        self.multipliers = Tensor(odd)
        per_token, per_feature = (splits[0], *[1] * (len(splits) - 1)), (1, *splits[1:])
        self.is_on = shard(ops.NotEqual(), per_token, ())
        self.times, self.plus = shard(ops.Mul(), per_token, ()), shard(ops.Add(), per_token, ())
        self.hash = shard(ops.Mul(), per_token, per_feature)
        self.below = shard(ops.Less(), splits, per_token)
        self.mask, self.rescale = shard(ops.Mul(), splits, splits), shard(ops.Mul(), splits, per_token)

    def construct(self, x: Tensor, keys: Tensor) -> Tensor:
        if not self.rate:
            return x
        on = ops.cast(self.is_on(keys, 0), ms.float32)
        limit = self.plus(self.times(on, -self.rate * 2.0**32), 2.0**31)
        gain = self.plus(self.times(on, self.rate / (1 - self.rate)), 1.0)
        kept = self.below(ops.cast(self.hash(keys, self.multipliers), ms.float32), limit)
        return self.rescale(self.mask(x, ops.cast(kept, x.dtype)), ops.cast(gain, x.dtype))


class AttentionMask(nn.Cell):
    """[B, 1, T, S]: true where a key is in the future or in another document."""

    def __init__(self, plan: ModelPlan) -> None:
        super().__init__()
        self.length = length = plan.model.seq_len
        rows = (plan.parallel.data, 1, 1, 1)
        self.future = Tensor(np.triu(np.ones((1, 1, length, length), bool), 1))
        self.differs = shard(ops.NotEqual(), rows, rows)
        self.either = shard(ops.LogicalOr(), rows, (1, 1, 1, 1))

    def construct(self, segments_BT: Tensor) -> Tensor:
        of_query = segments_BT.reshape(-1, 1, self.length, 1)
        of_key = segments_BT.reshape(-1, 1, 1, self.length)
        return self.either(self.differs(of_query, of_key), self.future)


class Attention(nn.Cell):
    def __init__(self, plan: ModelPlan, seed: tuple[int, ...]) -> None:
        super().__init__()
        model, data, tensor = plan.model, plan.parallel.data, plan.parallel.tensor
        self.length, self.width = model.seq_len, model.hidden_size
        self.heads_shape = (-1, model.seq_len, model.num_heads, model.hidden_size // model.num_heads)
        self.query_scale = 1 / math.sqrt(self.heads_shape[-1])
        heads, rows = (data, tensor, 1, 1), (data, 1, 1, 1)
        self.scale = shard(ops.Mul(), (data, tensor), ())
        self.heads_first = shard(ops.Transpose(), (data, 1, tensor, 1))
        self.scores = shard(ops.BatchMatMul(transpose_b=True), heads, heads)
        self.penalty, self.add = shard(ops.Mul(), rows, ()), shard(ops.Add(), heads, rows)
        self.mask, self.softmax = AttentionMask(plan), shard(ops.Softmax(-1), heads)
        features = (1, model.num_heads, 1, self.length)
        self.dropout = Dropout(plan.recipe.attention_dropout, seed, features, heads)
        self.attend = shard(ops.BatchMatMul(), heads, heads)
        self.positions_first = shard(ops.Transpose(), heads)

    def construct(self, q: Tensor, k: Tensor, v: Tensor, _: Tensor, segments: Tensor, keys: Tensor) -> Tensor:
        # Scaling the query, not the scores, keeps their float16 sums in range.
        q_BHTK = self.heads_first(self.scale(q, self.query_scale).reshape(self.heads_shape), (0, 2, 1, 3))
        k_BHSK = self.heads_first(k.reshape(self.heads_shape), (0, 2, 1, 3))
        v_BHSK = self.heads_first(v.reshape(self.heads_shape), (0, 2, 1, 3))
        scores_BHTS = ops.cast(self.scores(q_BHTK, k_BHSK), ms.float32)
        masked_B1TS = ops.cast(self.mask(segments), ms.float32)
        scores_BHTS = self.add(scores_BHTS, self.penalty(masked_B1TS, MASKED_SCORE))
        probs_BHTS = ops.cast(self.softmax(scores_BHTS), q.dtype)
        probs_BHTS = self.dropout(probs_BHTS, keys.reshape(-1, 1, self.length, 1))
        return self.positions_first(self.attend(probs_BHTS, v_BHSK), (0, 2, 1, 3)).reshape(-1, self.width)


class FlashAttention(nn.Cell):
    """The 910B's fused kernel, which does not store the attention matrix."""

    def __init__(self, plan: ModelPlan) -> None:
        super().__init__()
        model, data = plan.model, plan.parallel.data
        self.rows_shape = (-1, model.seq_len, model.hidden_size)
        scale = 1 / math.sqrt(model.hidden_size // model.num_heads)
        heads = (data, 1, plan.parallel.tensor)
        kernel = FlashAttentionScore(model.num_heads, scale_value=scale, input_layout="BSH", sparse_mode=0)
        self.mask = AttentionMask(plan)
        self.attend = shard(kernel, heads, heads, heads, (data, 1, 1, 1))

    def construct(self, q: Tensor, k: Tensor, v: Tensor, _: Tensor, segments: Tensor, keys: Tensor) -> Tensor:
        q, k, v = q.reshape(self.rows_shape), k.reshape(self.rows_shape), v.reshape(self.rows_shape)
        context = self.attend(q, k, v, None, None, None, ops.cast(self.mask(segments), ms.uint8), None)[3]
        return context.reshape(-1, self.rows_shape[-1])
