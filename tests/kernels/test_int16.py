"""Products in 16-bit integers, against float64."""

import jax
import numpy as np
import pytest

from input_pipeline.io.errors import UserError
from pangu_jax.config import ModelConfig
from pangu_jax.kernels.choice import Target
from pangu_jax.kernels.cpu.int16_product import RUN, int16_product
from partitioning.plan import Plan
from tests import reference
from tests.models import loss_and_gradients, packed_rows, small_config, trainer_for

product = jax.jit(int16_product, static_argnums=(2, 3))


def in_every_layout(a_MK, b_KN):
    for a_axis, b_axis in np.ndindex(2, 2):
        yield np.asarray(product(a_MK if a_axis else a_MK.T, b_KN.T if b_axis else b_KN, a_axis, b_axis))


@pytest.mark.parametrize("m, k, n", [(1, 1, 1), (37, 2 * RUN + 45, 290), (144, RUN, 16)])
def test_each_entry_is_as_precise_as_float16_at_any_scale(m, k, n):
    rng = np.random.default_rng(m)
    a = (rng.standard_t(3, (m, k)) * 10.0 ** rng.uniform(-10, 10, (m, 1))).astype("f")
    b = (rng.standard_t(3, (k, n)) * 10.0 ** rng.uniform(-10, 10, n)).astype("f")
    exact = a.astype("d") @ b
    typical = np.outer(np.linalg.norm(a.astype("d"), axis=1), np.linalg.norm(b.astype("d"), axis=0)) / k**0.5
    for found in in_every_layout(a, b):
        errors = (found - exact) / typical
        assert np.sqrt(np.mean(errors**2)) < 2**-11 and np.abs(errors).max() < 2**-9


def test_the_largest_sums_do_not_overflow_and_faults_are_not_hidden():
    a = np.zeros((6, 2 * RUN), "f")
    a[0], a[1], a[2, 7], a[4, 3], a[5, 300] = 1, -1, -5, np.nan, np.inf
    for found in in_every_layout(a, a[:4].T):
        np.testing.assert_allclose(found[:4], a[:4] @ a[:4].T, rtol=2e-4)
        assert not np.isfinite(found[4:]).any()


def test_a_wide_model_gets_better_gradients_than_in_float16_on_one_device_and_on_a_mesh():
    wide = {"model__hidden_size": 256, "model__num_heads": 4, "model__seq_len": 32, "model__num_layers": 2}
    config = small_config(**wide, train__dtype="int16")
    weights, rows = reference.random_weights(config.model), packed_rows(config.model, 8)

    def gradients(config, plan=None):
        loss, found = loss_and_gradients(trainer_for(config, plan), weights, rows)
        return loss, np.concatenate([x.ravel() for x in found.values()])

    _, exact = gradients(small_config(**wide, train__dtype="float32"))
    _, in_float16 = gradients(small_config(**wide, train__dtype="float16"))
    for plan in (Plan(), Plan(data=2, tensor=2)):
        loss, found = gradients(config, plan)
        assert loss == pytest.approx(reference.loss(config.model, weights, rows), rel=1e-3)
        assert (
            0
            < np.linalg.norm(found - exact)
            < np.linalg.norm(in_float16 - exact)
            < 0.01 * np.linalg.norm(exact)
        )


def test_int16_is_chosen_only_where_it_is_faster():
    wide, narrow = ModelConfig(), ModelConfig(hidden_size=128)
    avx2 = Target("cpu", has_bfloat16=False, int16_is_faster=True)
    assert [avx2.training_dtype(model, None) for model in (wide, narrow)] == ["int16", "float32"]
    assert (
        avx2.training_dtype(wide, "float32") == Target("cpu", False).training_dtype(wide, None) == "float32"
    )
    with pytest.raises(UserError, match="int16 is for CPUs"):
        Target("gpu", True).training_dtype(wide, "int16")
