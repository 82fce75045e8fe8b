"""A model's loss and gradients over the whole mesh: the executor, and what happens once a step around it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from partitioning.collectives import gather_weight, scatter_gradient, sum_over_copies
from partitioning.executor import Parts, Stage, Tree
from partitioning.placement import Placement
from partitioning.rules import AXIS_RULES, DATA, STAGE, WeightSpec
from partitioning.trainable import select
from partitioning.unrolled import UnrolledStage


@dataclass(frozen=True)
class ShardedLoss:
    placement: Placement
    parts: Parts
    dtype: DTypeLike  # of the layers' matrices while they are in use
    selective_policy: Callable[..., bool]  # what `recompute=selective` stores
    trainable: Tree = (
        None  # the specs of the weights that get gradients, with None for the rest; by default all
    )
    most_unrolled_layers: int = 0

    def value(self, weights: Tree, rows: Tree) -> Array:
        def on_device(weights: Tree, rows: Tree) -> Array:
            return lax.psum(self._stage(Stage, weights, rows).loss(), (DATA, STAGE))

        return self._on_every_device(on_device, PartitionSpec())(weights, rows)

    def value_and_gradients(self, weights: Tree, rows: Tree) -> tuple[Array, Tree]:
        plan, trainable = self.placement.plan, self.trainable or self.placement.specs

        def reduce(spec: WeightSpec, gradient: Array) -> Array:
            if self._once_a_step(spec):
                gradient = scatter_gradient(plan, spec, gradient)
            return sum_over_copies(plan, spec, gradient)

        def on_device(weights: Tree, rows: Tree) -> tuple[Array, Tree]:
            unrolls = plan.unrolls(len(self.placement.layer_order), self.most_unrolled_layers)
            stage = self._stage(UnrolledStage if unrolls else Stage, weights, rows)
            loss, d_shared, d_layers = stage.loss_and_gradients()
            gradients = jax.tree.map(reduce, trainable, {"shared": d_shared, "layers": d_layers})
            return lax.psum(loss, (DATA, STAGE)), gradients

        out_specs = PartitionSpec(), select(trainable, self.placement.partition_specs)
        return self._on_every_device(on_device, out_specs)(weights, rows)

    def _stage(self, kind: type[Stage], weights: Tree, rows: Tree) -> Stage:
        plan, specs = self.placement.plan, self.placement.specs

        def ready(spec: WeightSpec, weight: Array) -> Array:
            if spec.stacked and spec.is_matrix:
                weight = weight.astype(self.dtype)
            return gather_weight(plan, spec, weight) if self._once_a_step(spec) else weight

        weights = jax.tree.map(ready, specs, weights)
        rows = jax.tree.map(lambda x: x.reshape(plan.microbatches, -1, *x.shape[1:]), rows)
        parts = self.parts
        if plan.recompute != "none":
            policy = self.selective_policy if plan.recompute == "selective" else None
            layer = jax.checkpoint(parts.layer, policy=policy, prevent_cse=False, static_argnums=(5,))
            parts = parts._replace(layer=layer)
        trainable = tuple((self.trainable or specs)[group] for group in ("shared", "layers"))
        return kind(plan, parts, specs["layers"], trainable, weights["shared"], weights["layers"], rows)

    def _once_a_step(self, spec: WeightSpec) -> bool:
        return not (spec.stacked and self.placement.plan.gathers_layer_by_layer)

    def _on_every_device(self, function: Callable[[Tree, Tree], Any], out_specs: Any) -> Callable[..., Any]:
        in_specs = self.placement.partition_specs, PartitionSpec(AXIS_RULES["batch"])
        manual = partial(jax.shard_map, mesh=self.placement.mesh, check_vma=False)
        return manual(function, in_specs=in_specs, out_specs=out_specs)
