"""What runs on the chips: a model's sizes and weights, and the ways of the software that trains it."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from partitioning.plan import Plan, Workload
from partitioning.rules import MESH_AXES, WeightSpec

FLOAT32 = 4  # bytes of a weight, or of one of its two moments


@dataclass(frozen=True, kw_only=True)
class Software:
    """The defaults are this package's executor. The Ascend runner and published runs differ from it."""

    # Fused: scores never reach memory. Blocked: they do, but are not stored. Plain: they are stored.
    attention: Literal["fused", "blocked", "plain"] = "fused"
    splits_sequence: bool = True  # between blocks, over the tensor axis
    lean: bool = True  # `selective` stores only products, and `full` skips a layer's last matmul
    fuses_accumulation: bool = False  # a matmul adds its weight gradient straight into the sum
    most_unrolled_layers: int = 0  # unrolled, it fuses accumulation and copies nothing into stacks
    stores_mask: bool = True  # of the documents, for fused attention
    pace: float = 1.0  # of its passes, against the runs that the hardware's efficiencies are fitted to
    unrolled_pace: float = 1.0
    overlap: Literal["none", "backward", "all"] = "backward"  # which collectives run beside matmuls
    gathers_once: bool = False  # sharded weights are gathered once a step, even with no pipeline
    narrows_late: bool = False  # weights are narrowed at each use, unless they are gathered first
    stores_float32: bool = False  # the inputs of norms, where nothing is recomputed
    gradient_bytes: int = FLOAT32
    logit_rows: int | None = None  # tokens whose logits exist at one time; unset: a microbatch's
    axis_order: tuple[str, ...] = MESH_AXES  # the last lies on neighbouring chips
    fills_pipeline: bool = False  # it needs a microbatch for each stage
    muon_turns: int | None = None  # matrices that sharded replicas gather together; unset: they trade pieces


def is_sharded(plan: Plan) -> bool:
    return plan.optimizer_shard and plan.data > 1


class Weights(NamedTuple):
    """How many of each kind of weight a chip has."""

    layer: int  # in one layer
    matrices: int  # the part of those that is not a bias or a norm's
    widths: int  # inputs plus outputs of one layer's matrices
    shared: int
    table: int  # the word embedding, which is among the shared
    layer_state: int  # bytes of the optimizer's, for one layer
    shared_state: int


@dataclass(frozen=True, eq=False)
class Program:
    work: Workload
    specs: tuple[WeightSpec, ...]
    number_bytes: int = 2  # of activations, and of matrices in use
    software: Software = Software()
    muon_rounds: int = 0  # of Newton-Schulz on each matrix of a layer; 0 under AdamW
    is_frozen: bool = False  # prompt tuning: the weights have no gradients and no moments
    custom_state_bytes: tuple[int, ...] | None = None  # of a user's own optimizer; see `state_bytes`
    _weights: dict[tuple[int, int], Weights] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def weight_count(self) -> int:
        return sum(math.prod(spec.shape) for spec in self.specs)

    @cached_property
    def attention_flops(self) -> int:
        """The part of `layer_flops` that involves no weight."""
        return self.work.layer_flops - replace(self.work, seq_len=0).layer_flops

    @cached_property
    def matrix_widths(self) -> list[int]:
        """For each matrix of a layer, the side that is not the hidden size."""
        matrices = (spec for spec in self.specs if spec.stacked and spec.is_matrix)
        return [math.prod(spec.shape[1:]) // self.work.hidden_size for spec in matrices]

    @cached_property
    def state_bytes(self) -> tuple[int, ...]:
        """For each of `specs`, the optimizer's bytes a number. Adam keeps two moments, and Muon one."""
        by_muon = (self.muon_rounds and spec.stacked and spec.is_matrix for spec in self.specs)
        return self.custom_state_bytes or tuple(FLOAT32 * (1 if one else 2) for one in by_muon)

    def weights(self, plan: Plan) -> Weights:
        """Those that a chip works with, once optimizer sharding is undone."""
        return self._count(plan.tensor, shards=1)

    def owned_weights(self, plan: Plan) -> Weights:
        """Those that a chip keeps and updates."""
        return self._count(plan.tensor, shards=plan.data if plan.optimizer_shard else 1)

    def gathered_bytes(self, plan: Plan) -> int:
        return FLOAT32 if self.software.narrows_late and not is_sharded(plan) else self.number_bytes

    def gathers_layer_by_layer(self, plan: Plan) -> bool:
        return plan.gathers_layer_by_layer and not self.software.gathers_once

    def is_unrolled(self, plan: Plan) -> bool:
        return plan.unrolls(self.work.num_layers, self.software.most_unrolled_layers)

    def microbatch_tokens(self, plan: Plan) -> int:
        return self.work.batch_size // (plan.data * plan.microbatches) * self.work.seq_len

    def stream_width(self, plan: Plan) -> float:
        """Numbers of the residual stream that a chip holds for each token."""
        return self.work.hidden_size / (plan.tensor if self.software.splits_sequence else 1)

    def scores_a_token(self, plan: Plan) -> float:
        return self.work.seq_len * self.work.num_heads / plan.tensor

    def _count(self, tensor: int, shards: int) -> Weights:
        if (tensor, shards) not in self._weights:
            plan = Plan(data=shards, tensor=tensor, optimizer_shard=True)
            layer = [spec.shard_shape(plan)[1:] for spec in self.specs if spec.stacked]
            shared = [(spec, math.prod(spec.shard_shape(plan))) for spec in self.specs if not spec.stacked]
            state = [
                (spec.stacked, size * math.prod(spec.shard_shape(plan)[spec.stacked :]))
                for spec, size in zip(self.specs, self.state_bytes, strict=True)
            ]
            self._weights[tensor, shards] = Weights(
                layer=sum(map(math.prod, layer)),
                matrices=sum(math.prod(shape) for shape in layer if len(shape) == 2),
                widths=sum(sum(shape) for shape in layer if len(shape) == 2),
                shared=sum(size for _, size in shared),
                table=sum(size for spec, size in shared if "vocab" in spec.axes),
                layer_state=sum(size for stacked, size in state if stacked),
                shared_state=sum(size for stacked, size in state if not stacked),
            )
        return self._weights[tensor, shards]
