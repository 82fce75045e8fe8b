"""The model as a plain Flax module."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import pangu_jax
from input_pipeline.io.errors import UserError
from pangu_jax.model import network
from pangu_jax.model.weights import weight_specs
from tests.inference.models import SHAPE, logits, random_ids, random_model, saved

IDS = np.array([random_ids(9), random_ids(9, seed=1)])


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    return pangu_jax.load_flax(saved(random_model(), tmp_path_factory.mktemp("flax") / "model"))


def test_apply_gives_the_references_logits(loaded):
    module, variables = loaded
    expected = [logits(random_model(), row) for row in IDS]
    np.testing.assert_allclose(jax.jit(module.apply)(variables, IDS), expected, atol=2e-5)


def test_init_gives_the_tree_that_was_loaded(loaded):
    module, variables = loaded
    fresh = jax.eval_shape(module.init, jax.random.key(0), IDS)
    assert jax.tree.map(np.shape, fresh) == jax.tree.map(np.shape, variables)


def test_forward_and_reverse_derivatives_agree(loaded):
    module, variables = loaded

    def total(variables):
        return module.apply(variables, IDS)[..., 7].sum()

    forward = jax.jit(lambda v: jax.jvp(total, (v,), (v,))[1])(variables)
    terms = jax.tree.map(np.vdot, jax.jit(jax.grad(total))(variables), variables)
    assert forward == pytest.approx(sum(jax.tree.leaves(terms)), rel=1e-3)


def test_dropout_follows_its_key(loaded):
    module, variables = loaded
    dropped = jax.jit(lambda seed: module.apply(variables, IDS, rngs={"dropout": jax.random.key(seed)}))
    assert np.array_equal(dropped(0), dropped(0)) and np.abs(dropped(0) - dropped(1)).max() > 0.1


def test_the_network_names_no_mesh_axis(loaded):
    """With no mesh set, a collective or a constraint that named one would fail or show in the trace."""
    module, variables = loaded
    traced = str(jax.make_jaxpr(module.apply)(variables, IDS))
    assert "dot_general" in traced and "sharding_constraint" not in traced and "axis_name" not in traced


def test_a_row_past_the_context_is_refused(loaded):
    module, variables = loaded
    with pytest.raises(ValueError, match=r"model\.seq_len=48"):
        module.apply(variables, np.zeros((1, 49), int))


def test_a_weight_without_axes_is_refused_by_name(monkeypatch):
    class Norm(network.Module):
        @nn.compact
        def __call__(self, x):
            return x * self.param("gain", nn.initializers.ones, x.shape[-1:])

    monkeypatch.setattr(network, "LayerNorm", Norm)
    with pytest.raises(UserError, match=r"final_norm\.gain has no logical axes"):
        weight_specs.__wrapped__(SHAPE)
