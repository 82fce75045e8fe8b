"""The real train step for any config and chip count, without the hardware. Nothing is allocated."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from input_pipeline.dataset.rows import Rows
from pangu_jax.config import Config
from pangu_jax.planning import target_named, workload_of
from pangu_jax.training.step import Trainer
from partitioning import compiled_program
from partitioning.absent_chips import absent_mesh
from partitioning.plan import Plan


class CompiledStep(NamedTuple):
    memory_gib: float  # a chip
    collectives: list[compiled_program.Collective]
    program: Any


def compile_step(config: Config, plan: Plan, chip: str) -> CompiledStep:
    compiled = lower_step(config, plan, chip).compile()
    return CompiledStep(
        compiled_program.memory_gib(compiled), compiled_program.collectives(compiled), compiled
    )


def lower_step(config: Config, plan: Plan, chip: str) -> Any:
    plan.check(workload_of(config), plan.chips)
    mesh = absent_mesh(plan, chip)
    target = target_named(chip)
    trainer = Trainer(config, plan, mesh, target)

    def described(shape: tuple[int, ...], dtype: Any, sharding: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    state = jax.tree.map(
        lambda x, at: described(x.shape, x.dtype, at), trainer.state_shapes, trainer.state_shardings
    )
    shape, by_row = (config.train.batch_size, config.model.seq_len), trainer.placement.by_row
    rows = Rows._make(
        described(shape, jnp.float32 if name == "weights" else jnp.int32, by_row) for name in Rows._fields
    )
    step, rate = (described((), dtype, trainer.placement.everywhere) for dtype in (jnp.int32, jnp.float32))
    platform = "cuda" if target.platform == "gpu" else target.platform
    return trainer.step.trace(state, rows, step, rate).lower(lowering_platforms=(platform,))
