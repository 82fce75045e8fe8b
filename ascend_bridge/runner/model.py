"""PanGu-α in MindSpore: `embed`, one uniform `layer`, and `head`, each on its pipeline stage."""

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops

from .layers import Attention, Dropout, FlashAttention, Linear, Lookup, Norm, shard, weight
from .layout import Shape
from .plan import ModelPlan
from .shape import LINEARS

DTYPES = {"float32": ms.float32, "float16": ms.float16, "bfloat16": ms.bfloat16}


class Parts:
    """The layers that hold matmuls, as training runs them. Inference hands the model its own."""

    def __init__(self, plan: ModelPlan) -> None:
        self.plan = plan

    def linear(self, inputs: int, outputs: int, reduced_to: Shape | None = None) -> nn.Cell:
        return Linear(self.plan, inputs, outputs, reduced_to)

    def attention(self, layer: int) -> nn.Cell:
        """It takes queries, keys, values, positions, segments and dropout keys."""
        plan = self.plan
        return FlashAttention(plan) if plan.fused_attention else Attention(plan, (plan.recipe.seed, layer, 1))

    def word_embedding(self) -> tuple[Parameter, nn.Cell]:
        """The table, and what looks ids up in it."""
        plan = self.plan
        return weight(plan.model.vocab_size, plan.model.hidden_size), Lookup(plan, plan.vocabulary_split)


class Embed(nn.Cell):
    def __init__(self, plan: ModelPlan, parts: Parts) -> None:
        super().__init__()
        model, rows = plan.model, (plan.parallel.data, 1)
        self.compute_type = DTYPES[plan.recipe.dtype]
        self.word_embedding, self.words = parts.word_embedding()
        self.position_embedding, self.positions = weight(model.seq_len, model.hidden_size), Lookup(plan)
        self.add = shard(ops.Add(), rows, rows)
        self.dropout = Dropout(plan.recipe.dropout, (plan.recipe.seed,), (1, model.hidden_size), rows)

    def construct(self, ids: Tensor, positions: Tensor, keys: Tensor) -> Tensor:
        x = self.add(self.words(self.word_embedding, ids), self.positions(self.position_embedding, positions))
        return self.dropout(ops.cast(x, self.compute_type), keys.reshape(-1, 1))


class Layer(nn.Cell):
    def __init__(self, plan: ModelPlan, parts: Parts, index: int) -> None:
        super().__init__()
        model, recipe = plan.model, plan.recipe
        hidden, rows = model.hidden_size, (plan.parallel.data, 1)
        self.is_query_layer = index == model.num_layers - 1
        self.norm_first = model.final_norm == "before_query"
        if self.is_query_layer:
            self.query_embedding, self.lookup = weight(model.seq_len, hidden), Lookup(plan)
            self.final_norm = Norm(plan)
        self.starts_stage, self.gather = plan.ends_stage(index - 1), shard(ops.Identity(), rows)
        self.attention_norm, self.ffn_norm = Norm(plan), Norm(plan)
        self.query, self.key, self.value = (parts.linear(hidden, hidden) for _ in range(3))
        self.attention = parts.attention(index)
        self.attention_out = parts.linear(hidden, hidden, reduced_to=rows)
        self.ffn_up = parts.linear(hidden, model.ffn_size)
        self.gelu = shard(ops.GeLU(), (plan.parallel.data, plan.parallel.tensor))  # the tanh form
        # A stage ends with a reduce-scatter, so that each tensor-parallel rank sends only its own rows.
        last_rows = (plan.parallel.data * plan.parallel.tensor, 1) if plan.ends_stage(index) else rows
        self.ffn_down = parts.linear(model.ffn_size, hidden, reduced_to=last_rows)
        self.attention_dropout = Dropout(recipe.dropout, (recipe.seed, index, 2), (1, hidden), rows)
        self.ffn_dropout = Dropout(recipe.dropout, (recipe.seed, index, 3), (1, hidden), last_rows)
        self.attention_add = shard(ops.Add(), rows, rows)
        self.ffn_add = shard(ops.Add(), last_rows, last_rows)

    def matmuls(self) -> list[ops.Primitive]:
        """Selective recomputation (remat) stores only their outputs."""
        return [*(getattr(self, linear).matmul for linear in LINEARS), self.attention.attend]

    def construct(self, x: Tensor, positions: Tensor, segments: Tensor, keys: Tensor) -> Tensor:
        if self.starts_stage:
            x = self.gather(x)  # one all-gather, before a norm casts to float32
        if self.is_query_layer and self.norm_first:
            x = self.final_norm(x)
        normed = query_input = self.attention_norm(x)
        if self.is_query_layer:
            # The Query layer's queries come from a learned position embedding, not from the hidden state.
            query_input = ops.cast(self.lookup(self.query_embedding, positions), x.dtype)
        q, k, v = self.query(query_input), self.key(normed), self.value(normed)
        context = self.attention(q, k, v, positions, segments, keys)
        x = self.attention_add(x, self.attention_dropout(self.attention_out(context), keys.reshape(-1, 1)))
        fed = self.ffn_down(self.gelu(self.ffn_up(self.ffn_norm(x))))
        x = self.ffn_add(x, self.ffn_dropout(fed, keys.reshape(-1, 1)))
        if self.is_query_layer and not self.norm_first:
            x = self.final_norm(x)
        return x


class Head(nn.Cell):
    """Vocabulary-parallel cross-entropy, as a weighted sum. No rank holds all logits of a token."""

    def __init__(self, plan: ModelPlan) -> None:
        super().__init__()
        self.vocab_size = plan.model.vocab_size
        rows, logits = (plan.parallel.data, 1), (plan.parallel.data, plan.vocabulary_split)
        self.project = shard(ops.MatMul(transpose_b=True), rows, (plan.vocabulary_split, 1))
        self.row_max = shard(ops.ReduceMax(keep_dims=True), logits)
        self.row_sum = shard(ops.ReduceSum(keep_dims=True), logits)
        self.shift, self.exp = shard(ops.Sub(), logits, rows), shard(ops.Exp(), logits)
        self.one_hot, self.pick = shard(ops.OneHot(), logits, (), ()), shard(ops.Mul(), logits, logits)
        self.one, self.zero = Tensor(1, ms.float32), Tensor(0, ms.float32)
        self.log, self.minus = shard(ops.Log(), rows), shard(ops.Sub(), rows, rows)
        self.weigh, self.total = shard(ops.Mul(), rows, rows), shard(ops.ReduceSum(), rows)

    def logits(self, x: Tensor, word_embedding: Tensor) -> Tensor:
        return ops.cast(self.project(x, ops.cast(word_embedding, x.dtype)), ms.float32)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits = self.shift(logits, ops.stop_gradient(self.row_max(logits, -1)))
        is_target = self.one_hot(targets.reshape(-1), self.vocab_size, self.one, self.zero)
        normalizer = self.log(self.row_sum(self.exp(logits), -1))
        return self.minus(normalizer, self.row_sum(self.pick(logits, is_target), -1))

    def construct(self, x: Tensor, word_embedding: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        losses = self.losses(self.logits(x, word_embedding), targets)
        return self.total(self.weigh(losses, weights.reshape(-1, 1)))


class PanGu(nn.Cell):
    """Rows to their loss. The weights of a batch sum to 1, so microbatches and data shards simply add up."""

    def __init__(self, plan: ModelPlan, parts: Parts | None = None) -> None:
        super().__init__()
        parts = parts or Parts(plan)
        self.embed = Embed(plan, parts)
        self.layers = nn.CellList([Layer(plan, parts, index) for index in range(plan.model.num_layers)])
        self.head = Head(plan)
        for path, parameter in self.parameters_and_names():
            # The stored names of the embeddings and the final norm have no layer prefix.
            outer = [name for name in ("final_norm", "word_", "position_", "query_embedding") if name in path]
            parameter.name = path[path.index(outer[0]) :] if outer else path
        if plan.parallel.pipeline > 1:
            self.embed.pipeline_stage, self.head.pipeline_stage = 0, plan.parallel.pipeline - 1
            for index, layer in enumerate(self.layers):
                layer.pipeline_stage = plan.stage_of_layer(index)
        for layer in self.layers:
            if plan.parallel.recompute == "full":
                layer.recompute()
            elif plan.parallel.recompute == "selective":
                layer.recompute(mp_comm_recompute=False)
                for matmul in layer.matmuls():
                    matmul.recompute(False)

    def hidden_states(self, ids: Tensor, positions: Tensor, segments: Tensor, keys: Tensor) -> Tensor:
        x = self.embed(ids, positions, keys)
        for layer in self.layers:
            x = layer(x, positions, segments, keys)
        return x

    def construct(
        self, ids: Tensor, targets: Tensor, positions: Tensor, segments: Tensor, weights: Tensor, keys: Tensor
    ) -> Tensor:
        x = self.hidden_states(ids, positions, segments, keys)
        return self.head(x, self.embed.word_embedding, targets, weights)


class MicrobatchedPanGu(PanGu):
    """One subgraph that all microbatches share. Only MindSpore's parallel compiler takes this form."""

    @ms.lazy_inline
    def __init__(self, plan: ModelPlan) -> None:
        super().__init__(plan)
