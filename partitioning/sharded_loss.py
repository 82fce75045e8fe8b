"""A model's loss and gradients over the whole mesh: the executor, and what happens once a step around it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from partitioning.collectives import (
    data_axis,
    finish_scatter,
    gather_weight,
    scatter_gradient,
    sum_over_copies,
)
from partitioning.executor import Parts, Stage
from partitioning.overlap import ShardedMatrices
from partitioning.placement import Placement
from partitioning.plan import bucket_size
from partitioning.rules import AXIS_RULES, DATA, STAGE, WeightSpec
from partitioning.scanned import ScannedLayers
from partitioning.trainable import Tree, select
from partitioning.unrolled import UnrolledLayers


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
            dtype = self._gradient_dtype if spec.is_matrix and plan.data > 1 else jnp.float32
            if data_axis(plan, spec) is None:
                return sum_over_copies(plan, spec, gradient.astype(dtype)).astype(jnp.float32)
            if not (spec.stacked and spec.is_matrix):  # the executor has scattered those
                gradient = scatter_gradient(plan, spec, gradient, dtype)
            return sum_over_copies(plan, spec, finish_scatter(plan, spec, gradient, dtype))

        def on_device(weights: Tree, rows: Tree) -> tuple[Array, Tree]:
            unrolls = plan.unrolls(len(self.placement.layer_order), self.most_unrolled_layers)
            loss, d_shared, d_layers = self._stage(weights, rows, unrolls).loss_and_gradients()
            gradients = jax.tree.map(reduce, trainable, {"shared": d_shared, "layers": d_layers})
            return lax.psum(loss, (DATA, STAGE)), gradients

        out_specs = PartitionSpec(), select(trainable, self.placement.partition_specs)
        return self._on_every_device(on_device, out_specs)(weights, rows)

    def _stage(self, weights: Tree, rows: Tree, unrolls: bool) -> Stage:
        plan, specs = self.placement.plan, self.placement.specs

        def ready(spec: WeightSpec, weight: Array) -> Array:
            if spec.is_matrix and (spec.stacked or plan.is_sharded) and weight.dtype == jnp.float32:
                weight = weight.astype(self.dtype)
            return weight if spec.stacked and spec.is_matrix else gather_weight(plan, spec, weight)

        weights = jax.tree.map(ready, specs, weights)
        rows = jax.tree.map(lambda x: x.reshape(plan.microbatches, -1, *x.shape[1:]), rows)
        layer = self.parts.layer
        if plan.recompute != "none":
            policy = self.selective_policy if plan.recompute == "selective" else None
            layer = jax.checkpoint(layer, policy=policy, prevent_cse=False, static_argnums=(5,))
        common = (
            plan,
            jax.jit(layer, static_argnums=5),  # traced for the top layer, and once for all the others
            weights["shared"],
            (self.trainable["shared"], self.trainable["layers"]),
            ShardedMatrices(plan, specs["layers"], self._gradient_dtype),
            len(self.placement.layer_order) // (plan.pipeline * plan.interleave),
            lax.axis_index(STAGE) if plan.pipeline > 1 else 0,
        )
        if not unrolls:
            return Stage(self.parts, ScannedLayers(*common), weights["layers"], rows)
        lanes = plan.lanes(plan.data * math.prod(jax.tree.leaves(rows)[0].shape[:2]))
        layer_shard = sum(math.prod(spec.shard_shape(plan)[1:]) for spec in jax.tree.leaves(specs["layers"]))
        layers = UnrolledLayers(*common, lanes, bucket_size(layer_shard))
        return Stage(self.parts, layers, weights["layers"], rows)

    @property
    def _gradient_dtype(self) -> DTypeLike:
        is_narrow = jnp.dtype(self.dtype) == jnp.bfloat16 and self.placement.plan.reduces_in_16_bits
        return jnp.bfloat16 if is_narrow else jnp.float32

    def _on_every_device(self, function: Callable[[Tree, Tree], Any], out_specs: Any) -> Callable[..., Any]:
        in_specs = self.placement.partition_specs, PartitionSpec(AXIS_RULES["batch"])
        manual = partial(jax.shard_map, mesh=self.placement.mesh, check_vma=False)
        return manual(function, in_specs=in_specs, out_specs=out_specs)
