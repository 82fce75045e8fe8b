"""A few steps of a small model on the whole mesh, against the same steps on one device in float32."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import optax

from input_pipeline.dataset.rows import Rows, pack
from input_pipeline.io.errors import UserError
from pangu_jax.config import Config, OptimizerConfig, TrainConfig
from pangu_jax.kernels.choice import LEAST_HIDDEN_TO_TRAIN, Target
from pangu_jax.training.step import Trainer, TrainState
from partitioning.hosts import decide_on_first_host
from partitioning.mesh import build_mesh
from partitioning.plan import Plan

STEPS, RATE, LOSS_SCALE = 3, 0.02, 2.0**10
SEQ_LEN, IDS_A_SHARD, END_ID, DOCUMENT_LENGTH = 128, 64, 1, 40
MAX_HIDDEN_SIZE = 1024  # the model is widened up to this, so that FSDP can shard every weight
# Of a shard's norm. An accelerator rounds the factors of a product to 16 bits or so, also in float32.
FLOAT32_TOLERANCE, ROUNDED_TOLERANCE = 1e-4, 0.08


def plan_with_every_axis(devices: int) -> Plan:
    tensor = math.gcd(devices, 2)
    pipeline = math.gcd(devices // tensor, 2)
    data = devices // tensor // pipeline
    return Plan(data=data, tensor=tensor, pipeline=pipeline, microbatches=2, optimizer_shard=data > 1)


def shrunk(config: Config, plan: Plan) -> tuple[Config, Plan]:
    """The job's mesh, number type and head size, and so its kernels, with as few weights as they allow."""
    head_size, least = config.model.head_size, min(config.model.hidden_size, LEAST_HIDDEN_TO_TRAIN)
    heads = plan.tensor * math.ceil(least / head_size / plan.tensor)
    if plan.optimizer_shard and math.lcm(heads * head_size, plan.data) <= MAX_HIDDEN_SIZE:
        heads = math.lcm(heads * head_size, plan.data) // head_size
    plan = replace(
        plan,
        microbatches=min(plan.microbatches, max(plan.pipeline, 2)),
        interleave=min(plan.interleave, 2),
        optimizer_shard=plan.optimizer_shard and heads * head_size % plan.data == 0,
    )
    model = replace(
        config.model,
        num_layers=max(plan.pipeline * plan.interleave, 2),
        hidden_size=heads * head_size,
        ffn_size=heads * head_size,
        num_heads=heads,
        seq_len=math.lcm(min(config.model.seq_len, SEQ_LEN), plan.tensor),
        vocab_size=IDS_A_SHARD * plan.tensor,
    )
    dtype = Target.of(jax.devices()[0]).training_dtype(config.model, config.train.dtype)
    train = TrainConfig(batch_size=plan.data * plan.microbatches, dtype=dtype)
    # With no clipping and no momentum to speak of, this optimizer's state is the last gradient.
    optimizer = OptimizerConfig(transform=lambda rate: optax.sgd(rate, momentum=0.0), clip_norm=1e9)
    return Config(model=model, train=train, optimizer=optimizer), plan


def check_gradients(config: Config, plan: Plan) -> str:
    config, plan = shrunk(config, plan)
    target = Target.of(jax.devices()[0])
    trainer = Trainer(config, plan, build_mesh(plan, jax.devices()), target)
    alone, plain = Plan(microbatches=plan.data), replace(config, train=replace(config.train, dtype="float32"))
    reference = Trainer(
        plain, alone, build_mesh(alone, jax.local_devices()[:1]), replace(target, only_xla=True)
    )

    errors = []
    expected_steps = _steps(reference, "highest")
    for step, (loss, gradients) in enumerate(_steps(trainer, None), 1):
        expected_loss, expected = next(expected_steps)
        errors.append((abs(loss / expected_loss - 1), f"the loss of step {step}"))
        for error, name in _differences(trainer, gradients, expected):
            errors.append((error, f"the gradient of {name} in step {step}"))
    own = max((error if math.isfinite(error) else math.inf, name) for error, name in errors)
    error, name = decide_on_first_host(own, max)
    is_exact = target.platform == "cpu" and trainer.dtype == "float32"
    if error > (FLOAT32_TOLERANCE if is_exact else ROUNDED_TOLERANCE):
        raise UserError(
            f"under {plan}, {name} is off one device's by {error:.2g} of its size. If PANGU_KERNELS=xla "
            "mends that, a kernel is at fault; otherwise a device, a link or the compiler is"
        )
    return f"{STEPS} steps in {trainer.dtype} under {plan} are within {error:.1g} of one device's gradients"


def _steps(trainer: Trainer, precision: str | None) -> Iterator[tuple[float, Any]]:
    """The loss and the gradients of each, which last until the next."""
    config, placement = trainer.config, trainer.placement
    state: TrainState = trainer.initial_state()
    scale = jax.device_put(np.float32(LOSS_SCALE), placement.everywhere)  # so that float16 skips no step
    state = state._replace(loss_scale=state.loss_scale._replace(scale=scale))
    size = config.train.batch_size
    for step in range(1, STEPS + 1):
        rows = Rows(*(x[placement.own_rows(size)] for x in _rows(config, step)))
        with jax.default_matmul_precision(precision):
            state, metrics = trainer.step(state, placement.put_rows(rows, size), step, RATE)
        yield float(metrics.loss), optax.tree.get(state.optimizer, "trace")


def _rows(config: Config, step: int) -> Rows:
    random, shape = np.random.default_rng(step), (config.train.batch_size, config.model.seq_len + 1)
    ids = np.minimum(random.geometric(0.05, shape) + END_ID, config.model.vocab_size - 1)
    ids[random.random(shape) < 1 / DOCUMENT_LENGTH] = END_ID
    return pack(list(ids), config.model.seq_len, end_id=END_ID, pad_id=0)


def _differences(trainer: Trainer, gradients: Any, expected: Any) -> Iterator[tuple[float, str]]:
    """For each shard that this host holds, the norm of its error over its own norm."""
    order = np.array(trainer.placement.layer_order)
    expected = jax.device_get(expected)
    expected["layers"] = jax.tree.map(lambda stack: stack[order], expected["layers"])
    wholes = jax.tree.leaves(expected)
    # Some gradients, such as the key bias's, are zero but for rounding. They are held to a share of the rest.
    floor = 0.1 * math.sqrt(sum(np.vdot(x, x) for x in wholes) / sum(x.size for x in wholes))
    for (path, gradient), whole in zip(jax.tree.leaves_with_path(gradients), wholes, strict=True):
        for shard in gradient.addressable_shards:
            part = whole[shard.index]
            size = np.linalg.norm(part) + floor * math.sqrt(part.size)
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            yield float(np.linalg.norm(np.asarray(shard.data) - part) / size), name
