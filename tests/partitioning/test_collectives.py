"""Gradients that are summed in bfloat16."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from partitioning import collectives
from partitioning.mesh import build_mesh
from partitioning.plan import MOST_16_BIT_TERMS, Plan
from partitioning.rules import DATA, WeightSpec


def ring_error(count, noise):
    """Of a sum that is rounded at each chip, when every chip's term is 1 plus its own noise."""
    terms = 1 + noise * np.random.default_rng(0).normal(size=(count, 2000))
    total = np.zeros(2000, jnp.bfloat16)
    for term in terms.astype(jnp.bfloat16):
        total += term
    return np.linalg.norm(np.float64(total) - terms.sum(0)) / np.linalg.norm(terms.sum(0))


@pytest.mark.parametrize("noise", [0.1, 0.3, 1, 3, 30])
def test_the_longest_ring_keeps_the_sum_however_well_its_terms_agree(noise):
    assert ring_error(MOST_16_BIT_TERMS, noise) < 0.03


def test_a_ring_through_a_whole_cluster_would_not():
    assert ring_error(1024, 1) > 0.1
    assert not Plan(data=1024).reduces_in_16_bits


@pytest.mark.parametrize("data, most", [(8, 4), (12, 4), (16, 2), (7, 4)])
def test_two_short_rings_give_each_chip_its_own_shard_of_the_sum(monkeypatch, data, most):
    monkeypatch.setattr(collectives, "MOST_16_BIT_TERMS", most)
    plan, spec = Plan(data=data, optimizer_shard=True), WeightSpec((5, 2 * data), ("mlp", "embed"))
    terms = np.random.default_rng(0).integers(-9, 9, (data, *spec.shape))  # whose sums are exact
    scatter = jax.shard_map(
        lambda own: collectives.finish_scatter(
            plan, spec, collectives.scatter_gradient(plan, spec, own[0], jnp.bfloat16), jnp.bfloat16
        ),
        mesh=build_mesh(plan, jax.devices()[:data]),
        in_specs=PartitionSpec(DATA),
        out_specs=PartitionSpec(None, DATA),
        check_vma=False,
    )
    np.testing.assert_array_equal(jax.jit(scatter)(jnp.bfloat16(terms)), terms.sum(0))
