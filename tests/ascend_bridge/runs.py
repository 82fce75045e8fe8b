"""Small runs and plans for the bridge's tests."""

import json

import numpy as np

from ascend_bridge.runner.plan import Parallel, Recipe, RunPlan
from ascend_bridge.runner.shape import ModelShape
from input_pipeline.io.files import as_path
from input_pipeline.io.tensors import LazyTensor
from pangu_jax.ports.ascend_export import export_ascend
from tests import commands
from tests.models import SMALL

RECIPE = Recipe(
    steps=30, batch_size=16, seed=0, dtype="float32", dropout=0.0, attention_dropout=0.0, init_std=0.02,
    weight_decay=0.1, beta1=0.9, beta2=0.95, epsilon=1e-8, clip_norm=1.0, first_loss_scale=2.0**16,
    steps_before_doubling=1000, skip_steps=(), checkpoint_every=10, checkpoint_minutes=30.0,
    keep_checkpoints=2, eval_every=10, norm_epsilon=1e-5,
)  # fmt: skip


def plan_of(model=SMALL, **parallel):
    shape, parallel = ModelShape.of(model), Parallel(**parallel)
    return RunPlan(hardware="ascend910", fused_attention=False, model=shape, parallel=parallel, recipe=RECIPE)


def in_memory(arrays):
    return {name: LazyTensor(x.shape, x.dtype, x.copy) for name, x in arrays.items()}


def random_state(plan, seed=0):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(shape, np.float32) for name, shape in plan.state_shapes().items()}


def exported(out, *, model=None, config=None, hardware="ascend910", chips=None, **values):
    """Names are dotted fields, written with two underscores."""
    overrides = {name.replace("__", "."): value for name, value in values.items()}
    model = model and str(model)
    export_ascend(
        as_path(out), model=model, config=config, overrides=overrides, hardware=hardware, chips=chips
    )
    return out


def exported_for_inference(out, model):
    commands.here("export", "--to=ascend", "--inference_only", f"--model={model}", f"--out={out}")
    return out


def metrics_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        found, wanted = np.asarray(actual[name]), np.asarray(expected[name])
        assert (found.dtype, found.shape, found.tobytes()) == (
            wanted.dtype,
            wanted.shape,
            wanted.tobytes(),
        ), name
