"""The small model that a cluster must train as JAX does, before the real run may start."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ascend_bridge.export import write_plan
from ascend_bridge.runner import folder
from ascend_bridge.runner.plan import RunPlan
from ascend_bridge.runner.shape import ONTO_RESIDUAL, ModelShape

STEPS = 3
HEAD_SIZE, SEQ_LEN, VOCAB_PER_SHARD = 16, 16, 32
# Relative to JAX in float32.
TOLERANCES = {
    "float32": {"loss": 1e-4, "grad_norm": 1e-3},
    "float16": {"loss": 1e-3, "grad_norm": 5e-3},
    "bfloat16": {"loss": 5e-3, "grad_norm": 2e-2},
}


def small_plan(plan: RunPlan) -> RunPlan:
    """The smallest model that every kind of parallelism in `plan` still shards, on all of its chips."""
    parallel = plan.parallel
    # The optimizer shard takes only tensors that the replicas divide.
    hidden_size = math.lcm(2 * HEAD_SIZE, parallel.tensor * HEAD_SIZE, math.gcd(parallel.data, 256))
    microbatches = min(
        parallel.microbatches, max(parallel.pipeline + parallel.microbatches % parallel.pipeline, 2)
    )
    model = ModelShape(
        num_layers=max(2, parallel.pipeline * parallel.interleave),
        hidden_size=hidden_size,
        ffn_size=2 * hidden_size,
        num_heads=hidden_size // HEAD_SIZE,
        seq_len=SEQ_LEN,
        vocab_size=VOCAB_PER_SHARD * parallel.tensor + (plan.vocabulary_split != parallel.tensor),
        final_norm=plan.model.final_norm,
    )
    recipe = dataclasses.replace(
        plan.recipe, steps=STEPS, batch_size=parallel.data * microbatches, skip_steps=()
    )
    parallel = dataclasses.replace(parallel, microbatches=microbatches)
    return dataclasses.replace(plan, model=model, parallel=parallel, recipe=recipe)


def learning_rate(model: ModelShape) -> float:
    """High enough that a wrong update shows in the next loss, and low enough that rounding does not grow."""
    return 0.07 / (model.hidden_size * model.num_layers)


def random_weights(model: ModelShape) -> dict[str, np.ndarray]:
    """Unlike a fresh model's, these make every tensor matter to the loss."""
    random, weights = np.random.default_rng(0), {}
    for name, shape in model.parameters().items():
        std = 0.1 if len(shape) == 1 else 1 / math.sqrt(shape[0] if name.endswith("kernel") else shape[1])
        if any(linear in name for linear in ONTO_RESIDUAL):
            std /= math.sqrt(2 * model.num_layers)
        weights[name] = (random.normal(name.endswith("scale"), std, shape)).astype(np.float32)
    return weights


def inference_model(model: ModelShape) -> ModelShape:
    """Two layers of two heads, of the real model's size."""
    hidden_size = 2 * model.hidden_size // model.num_heads
    return ModelShape(
        num_layers=2,
        hidden_size=hidden_size,
        ffn_size=2 * hidden_size,
        num_heads=2,
        seq_len=SEQ_LEN,
        vocab_size=VOCAB_PER_SHARD,
        final_norm=model.final_norm,
    )


def overflowing(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The same function, with keys and values far past float16's range, and queries far below it."""
    exponents = {".key.": 20, ".query.": -20, ".value.": 20, ".attention_out.kernel": -20}
    return {
        name: np.ldexp(x, sum(exponent for part, exponent in exponents.items() if part in name))
        for name, x in weights.items()
    }


def write_inference_check(
    out: Path, model: ModelShape, weights: Mapping[str, np.ndarray], ids: np.ndarray, logprobs: np.ndarray
) -> None:
    """`logprobs` are JAX's, for `ids[1:]`."""
    (out / folder.SELF_CHECK).mkdir(exist_ok=True)
    stored = {**dataclasses.asdict(model), **weights, "ids": ids, "logprobs": logprobs}
    np.savez(out / folder.INFERENCE_CHECK, allow_pickle=False, **stored)


def write_self_check(
    out: Path,
    plan: RunPlan,
    weights: Mapping[str, np.ndarray],
    rows: Mapping[str, np.ndarray],
    steps: Sequence[Mapping[str, float]],
) -> None:
    """`steps` holds JAX's `loss` and `grad_norm` for each update on `rows`."""
    place = out / folder.SELF_CHECK
    write_plan(place, plan)
    np.savez(place / folder.CHECK_WEIGHTS, allow_pickle=False, **weights)
    np.savez(place / folder.CHECK_ROWS, allow_pickle=False, **rows)
    expected = {
        "learning_rate": learning_rate(plan.model),
        "tolerances": TOLERANCES[plan.recipe.dtype],
        "steps": steps,
    }
    (place / folder.CHECK_EXPECTED).write_text(json.dumps(expected, indent=2))
