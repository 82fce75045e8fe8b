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
from partitioning.executor import Parts, Stage
from partitioning.layer_loops import ScannedLayers, UnrolledLayers
from partitioning.placement import Placement
from partitioning.rules import AXIS_RULES, DATA, STAGE, WeightSpec
from partitioning.trainable import Tree, select


@dataclass(frozen=True)
class ShardedLoss:
    placement: Placement
    parts: Parts
    dtype: DTypeLike  # of the layers' matrices while they are in use
    selective_policy: Callable[..., bool]  # what selective remat stores
    trainable: Tree  # a mask of the specs
    most_unrolled_layers: int = 0

    def value(self, weights: Tree, rows: Tree) -> Array:
        def on_device(weights: Tree, rows: Tree) -> Array:
            return lax.psum(self._stage(weights, rows, unrolls=False).loss(), (DATA, STAGE))

        return self._on_every_device(on_device, PartitionSpec())(weights, rows)

    def value_and_gradients(self, weights: Tree, rows: Tree) -> tuple[Array, Tree]:
        plan, trainable = self.placement.plan, self.trainable

        def reduce(spec: WeightSpec, gradient: Array) -> Array:
            if self._once_a_step(spec):
                gradient = scatter_gradient(plan, spec, gradient)
            return sum_over_copies(plan, spec, gradient)

        def on_device(weights: Tree, rows: Tree) -> tuple[Array, Tree]:
            unrolls = plan.unrolls(len(self.placement.layer_order), self.most_unrolled_layers)
            stage = self._stage(weights, rows, unrolls)
            loss, d_shared, d_layers = stage.loss_and_gradients()
            gradients = jax.tree.map(reduce, trainable, {"shared": d_shared, "layers": d_layers})
            return lax.psum(loss, (DATA, STAGE)), gradients

        out_specs = PartitionSpec(), select(trainable, self.placement.partition_specs)
        return self._on_every_device(on_device, out_specs)(weights, rows)

    def _stage(self, weights: Tree, rows: Tree, unrolls: bool) -> Stage:
        plan, specs = self.placement.plan, self.placement.specs

        def ready(spec: WeightSpec, weight: Array) -> Array:
            if spec.stacked and spec.is_matrix:
                weight = weight.astype(self.dtype)
            return gather_weight(plan, spec, weight) if self._once_a_step(spec) else weight

        weights = jax.tree.map(ready, specs, weights)
        rows = jax.tree.map(lambda x: x.reshape(plan.microbatches, -1, *x.shape[1:]), rows)
        layer, trainable = self.parts.layer, self.trainable
        if plan.recompute != "none":
            policy = self.selective_policy if plan.recompute == "selective" else None
            layer = jax.checkpoint(layer, policy=policy, prevent_cse=False, static_argnums=(5,))
        layers: ScannedLayers | UnrolledLayers
        if unrolls:
            layers = UnrolledLayers(trainable["layers"], weights["layers"])
            layer = jax.jit(layer, static_argnums=5)  # traced for the top layer, and once for all the others
        else:
            layers = ScannedLayers(plan, specs["layers"], trainable["layers"], weights["layers"])
        return Stage(
            plan, self.parts._replace(layer=layer), layers, weights["shared"], trainable["shared"], rows
        )

    def _once_a_step(self, spec: WeightSpec) -> bool:
        return not (spec.stacked and self.placement.plan.gathers_layer_by_layer)

    def _on_every_device(self, function: Callable[[Tree, Tree], Any], out_specs: Any) -> Callable[..., Any]:
        in_specs = self.placement.partition_specs, PartitionSpec(AXIS_RULES["batch"])
        manual = partial(jax.shard_map, mesh=self.placement.mesh, check_vma=False)
        return manual(function, in_specs=in_specs, out_specs=out_specs)
