"""Products in float8, against NumPy's rounding and through the training step."""

from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from input_pipeline.io.errors import UserError
from pangu_jax.config import ModelConfig
from pangu_jax.kernels.choice import Target
from pangu_jax.kernels.xla import float8
from pangu_jax.kernels.xla.matmul import plain_product
from partitioning.plan import Plan
from tests import reference
from tests.models import loss_and_gradients, packed_rows, small_config, trainer_for

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def rounded(x, dtype):
    scale = 2 ** np.ceil(np.log2(np.abs(x).max() / float(ml_dtypes.finfo(dtype).max)))
    return np.float64((x / scale).astype(dtype)) * scale


@pytest.mark.parametrize("size", [1e-12, 1, 1e9])
def test_both_passes_multiply_the_rounded_factors_at_any_scale(size):
    random = np.random.default_rng(0)
    x, dy, kernel = (np.float32(random.normal(size=shape)) for shape in ((24, 32), (24, 48), (32, 48)))
    x, dy = x * np.float32(size), dy / np.float32(size)
    codes, scale = float8.quantized(kernel, E4M3)
    matmul = partial(float8.matmul_by, plain_product)
    y, backward = jax.vjp(lambda x, w: matmul(x, float8.Float8(w, scale)), x, codes.astype(jnp.float32))
    x8, kernel8, dy8 = rounded(x, E4M3), rounded(kernel, E4M3), rounded(dy, E5M2)
    for actual, expected in zip((y, *backward(dy)), (x8 @ kernel8, dy8 @ kernel8.T, x8.T @ dy8), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6 * np.abs(expected).max())


def test_zeros_stay_zeros_and_a_fault_is_not_hidden():
    assert not np.float32(float8.quantized(jnp.zeros(4), E5M2).values).any()
    for fault in np.inf, np.nan:
        assert np.isnan(float8.quantized(jnp.array([1, fault]), E4M3).scale)


def test_only_chips_that_have_it_take_it():
    assert Target.nvidia(9).training_dtype(ModelConfig(), None) == "bfloat16"
    for target in Target.nvidia(8), Target("tpu", True):
        with pytest.raises(UserError, match="from Hopper on"):
            target.training_dtype(ModelConfig(), "float8")


@pytest.mark.slow
@pytest.mark.parametrize(
    "plan, unrolls",
    [
        (Plan(), False),
        (Plan(data=2, tensor=2, pipeline=2, interleave=2, microbatches=2, optimizer_shard=True), True),
    ],
)
def test_gradients_follow_float32_though_each_layer_has_another_scale(plan, unrolls):
    config = small_config(train__dtype="float8")
    weights, rows = reference.random_weights(config.model, std=0.05), packed_rows(config.model, 8)
    for layer in range(4):
        weights[f"layers.{layer}.ffn_up.kernel"] *= 2.0 ** (layer - 2)
    loss, gradients = loss_and_gradients(trainer_for(config, plan, unrolls), weights, rows)
    expected_loss, expected = loss_and_gradients(trainer_for(small_config()), weights, rows)
    assert loss == pytest.approx(expected_loss, abs=0.01)
    for name in (name for name in expected if name.endswith("kernel")):
        error = np.linalg.norm(gradients[name] - expected[name]) / np.linalg.norm(expected[name])
        assert 0.02 < error < 0.25, name  # E5M2 keeps three bits of each number
