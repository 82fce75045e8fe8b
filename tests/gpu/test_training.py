"""The kernels and the step that a GPU is given, against plain float32 on the processor."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pangu_jax.kernels.choice import Target
from pangu_jax.kernels.hopper.flash_attention import attend as hopper_attention
from pangu_jax.kernels.xla.attention import plain_attention
from pangu_jax.training.step import Trainer
from partitioning.mesh import build_mesh
from partitioning.plan import Plan
from tests import reference
from tests.kernels.test_training import out_and_gradients
from tests.models import gathered, packed_rows, placed, small_config

pytestmark = pytest.mark.gpu
WIDE = {"model__hidden_size": 256, "model__ffn_size": 512, "model__seq_len": 192, "model__num_layers": 3}


def on_the_processor():
    return jax.default_device(jax.devices("cpu")[0])


@pytest.mark.parametrize(
    "head_size, dtype", [(16, "bfloat16"), (64, "float16"), (80, "bfloat16"), (128, "bfloat16")]
)
def test_hopper_attention_for_documents_of_every_length(head_size, dtype):
    if not Target.of(jax.devices()[0]).is_hopper:
        pytest.skip("needs an H100 or H200, and a JAX that builds its kernels")
    random, places = np.random.default_rng(0), np.arange(448)
    scattered = np.cumsum(random.random((4, 448)) < np.array([[0.003], [0.01], [0.05], [0.3]]), 1)
    segments = np.int32(
        [0 * places, places, places // 64, (places + 1) // 64, (places + 63) // 64, *scattered]
    )
    arrays = random.normal(size=(4, *segments.shape, 3, head_size)).astype(jnp.dtype(dtype))
    actual, again = (out_and_gradients(hopper_attention, *arrays, segments) for _ in range(2))
    with on_the_processor():
        expected = out_and_gradients(plain_attention, *arrays.astype(np.float32), segments)
    np.testing.assert_allclose(actual, expected, atol=6e-2 if dtype == "bfloat16" else 8e-3)
    np.testing.assert_array_equal(actual, again)


@pytest.mark.parametrize(
    "dtype, plan, tolerance",
    [
        ("bfloat16", Plan(microbatches=2), 0.1),
        ("bfloat16", Plan(recompute="selective"), 0.1),
        ("float16", Plan(microbatches=4, recompute="full"), 0.02),
    ],
)
def test_gradients_follow_float32(dtype, plan, tolerance):
    def loss_and_gradients(dtype, plan, device):
        config = small_config(train__dtype=dtype, model__dropout=0.1, **WIDE)
        trainer = Trainer(config, plan, build_mesh(plan, [device]), Target.of(device))
        compiled = jax.jit(trainer.gradients, compiler_options=Target.of(device).compiler_options)
        weights = placed(trainer, reference.random_weights(config.model, std=0.07))
        loss, gradients = compiled(weights, packed_rows(config.model, 8), 1, 256.0)
        return float(loss), gathered(trainer, gradients)

    loss, gradients = loss_and_gradients(dtype, plan, jax.devices()[0])
    expected_loss, expected = loss_and_gradients("float32", Plan(), jax.devices("cpu")[0])
    assert loss == pytest.approx(expected_loss, rel=tolerance / 10)
    for name in (name for name in expected if not name.endswith("key.bias")):
        assert np.linalg.norm(gradients[name] - expected[name]) < tolerance * np.linalg.norm(
            expected[name]
        ), name
