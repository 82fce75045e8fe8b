"""One training step as one graph: gradients, their global norm, and the update."""

import mindspore as ms
import numpy as np
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops
from mindspore.ops.operations.math_ops import NPUClearFloatStatusV2, NPUGetFloatStatusV2
from mindspore.parallel.nn import GradAccumulation, Pipeline

from .model import MicrobatchedPanGu, PanGu
from .optimizers import AdamW, Muon, Tensors, host_scalar, hyper_map, rate_settings
from .plan import ASCEND_910, Recipe, RunPlan


def step_settings(
    recipe: Recipe, learning_rate: float | None, count: int, loss_scale: float
) -> dict[str, float]:
    """For update number `count`; without a learning rate, for no update."""
    own = {"may_update": learning_rate is not None, "unscale": 1 / loss_scale}
    return own | rate_settings(recipe, learning_rate or 0, count)


class OverflowRegister(nn.Cell):
    """The first 910 saturates where other chips give infinity, and notes that in a register."""

    def __init__(self) -> None:
        super().__init__()
        self.blank = Tensor(np.zeros(8, np.int32))
        self.read, self.clear = NPUGetFloatStatusV2(), NPUClearFloatStatusV2()

    def construct(self, after: Tensor) -> Tensor:
        flags = self.read(ops.depend(self.blank, after))
        flags = ops.depend(flags, self.clear(ops.depend(self.blank, flags)))
        return ops.cast(flags != 0, ms.float32).sum()


class TrainStep(nn.Cell):
    """The compiler shards only the forward and backward passes. What follows sees each rank's own shards."""

    def __init__(self, plan: RunPlan, model: PanGu, rank: int) -> None:
        super().__init__(auto_prefix=False)
        self.model = model
        for_adam = [weight for weight in model.get_parameters() if not plan.by_muon(weight.name)]
        for_muon = [weight for weight in model.get_parameters() if plan.by_muon(weight.name)]
        self.weights, self.adam_count = ParameterTuple(for_adam + for_muon), len(for_adam)
        self.adam = AdamW(plan, ParameterTuple(for_adam))
        self.muon = Muon(plan, ParameterTuple(for_muon), rank) if for_muon else None
        self.gradient = ms.value_and_grad(self.loss, None, self.weights)
        self.unscale, self.may_update = host_scalar("unscale"), host_scalar("may_update")
        self.clip_norm = plan.recipe.clip_norm
        # A shard that several ranks hold must count once in the norm. The last stage keeps its own part of
        # the tied table's gradient after sending it to the first, and that must not count at all.
        owned = plan.layouts(plan.stage_of_rank(rank))
        self.norm_weights = tuple(1 / owned[w.name].copies if w.name in owned else 0.0 for w in self.weights)
        self.sum_over_ranks = ops.AllReduce() if plan.parallel.chips > 1 else ops.Identity()
        saturates = plan.hardware == ASCEND_910 and ms.get_context("device_target") == "Ascend"
        self.register = OverflowRegister() if saturates else None

    def unscaled(self, gradient: Tensor) -> Tensor:
        return gradient * self.unscale

    def summed_squares(self, gradient: Tensor, weight: float) -> Tensor:
        return ops.square(gradient).sum() * weight

    def loss(
        self, ids: Tensor, targets: Tensor, positions: Tensor, segments: Tensor, weights: Tensor, keys: Tensor
    ) -> Tensor:
        return self.model(ids, targets, positions, segments, weights, keys)

    def construct(
        self, ids: Tensor, targets: Tensor, positions: Tensor, segments: Tensor, weights: Tensor, keys: Tensor
    ) -> Tensors:
        """The loss (on the last stage), the gradient norm, and whether nothing overflowed."""
        loss, gradients = self.batch_gradients((ids, targets, positions, segments, weights, keys))
        squares = ops.addn(hyper_map(self.summed_squares, gradients, self.norm_weights))
        overflows = ops.zeros_like(squares) if self.register is None else self.register(squares)
        totals = self.sum_over_ranks(ops.stack([squares, overflows]))
        norm = ops.sqrt(totals[0])
        is_finite = ops.logical_and(ops.isfinite(norm), totals[1] == 0)
        if ops.logical_and(is_finite, self.may_update > 0):
            clip = self.clip_norm / ops.maximum(norm, self.clip_norm)
            self.adam(gradients[: self.adam_count], clip)
            if self.muon is not None:
                self.muon(gradients[self.adam_count :], clip)
        return loss, norm, is_finite


class DataParallelStep(TrainStep):
    """Each rank holds the whole model, and is given only its own rows."""

    def __init__(self, plan: RunPlan) -> None:
        super().__init__(plan, PanGu(plan), rank=0)
        self.microbatches = plan.parallel.microbatches

    def batch_gradients(self, rows: Tensors) -> tuple[Tensor, Tensors]:
        size = rows[0].shape[0] // self.microbatches
        loss, gradients = self.gradient(*[field[:size] for field in rows])
        for nth in range(1, self.microbatches):
            # One at a time, or they would save no memory.
            microbatch = [ops.depend(field[nth * size : (nth + 1) * size], gradients) for field in rows]
            next_loss, next_gradients = self.gradient(*microbatch)
            loss, gradients = loss + next_loss, hyper_map(ops.add, gradients, next_gradients)
        return self.sum_over_ranks(loss), hyper_map(self.unscaled, hyper_map(self.sum_over_ranks, gradients))


class ShardedStep(TrainStep):
    """Each rank is given the whole batch, and MindSpore's parallel compiler shares out the work."""

    def __init__(self, plan: RunPlan, rank: int) -> None:
        parallel = plan.parallel
        accumulates = parallel.microbatches > 1
        super().__init__(plan, MicrobatchedPanGu(plan) if accumulates else PanGu(plan), rank)
        self.accumulates, self.shards_optimizer = accumulates, parallel.shards_optimizer
        if accumulates:
            schedule = Pipeline if parallel.pipeline > 1 else GradAccumulation
            self.model = schedule(self.model, parallel.microbatches)
            # The compiler finds them by this name.
            self.accumulators = self.weights.clone("accu_grads", "zeros")

    def batch_gradients(self, rows: Tensors) -> tuple[Tensor, Tensors]:
        loss, gradients = self.gradient(*rows)
        if self.accumulates:
            return loss, hyper_map(self.accumulated, gradients, self.accumulators)
        return loss, hyper_map(self.unscaled, gradients)

    def accumulated(self, gradient: Tensor, total: Parameter) -> Tensor:
        """MindSpore's own `PipelineGradReducer` does not compile without an optimizer shard."""
        total = ops.depend(total, gradient)
        result = self.unscaled(gradient if self.shards_optimizer else total)
        return ops.depend(result, ops.assign(ops.depend(total, result), ops.zeros_like(total)))
