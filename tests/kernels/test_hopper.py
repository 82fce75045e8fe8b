"""What can be known of Hopper's kernels without the card. `tests/gpu/` runs them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.experimental.pallas import mosaic_gpu as plgpu

from pangu_jax.kernels.choice import Target
from pangu_jax.kernels.hopper import decode_attention, flash_attention, norm, softmax, tiles
from pangu_jax.kernels.hopper import decode_matmul as matrices
from pangu_jax.kernels.hopper.decode_attention import block_mask
from pangu_jax.kernels.xla.attention import plain_attention
from pangu_jax.kernels.xla.matrix import Matrix
from pangu_jax.kernels.xla.paged_attention import AttentionMetadata, KVCache
from tests.kernels.test_training import inputs, out_and_gradients

new_jax = pytest.mark.skipif(
    not Target.nvidia(9).is_hopper, reason="Hopper kernels need JAX 0.11.2 or later, and so Python 3.12"
)


def test_a_tokens_reach_is_its_document():
    segments = np.cumsum(np.random.default_rng(0).random((5, 70)) < [[0], [0.05], [0.2], [0.6], [1]], 1)
    first, last = flash_attention.reach_of(segments)
    for row, place in np.ndindex(segments.shape):
        document = np.flatnonzero(segments[row] == segments[row, place])
        assert (first[row, place], last[row, place]) == (document[0], document[-1])


def test_each_query_sees_the_slots_of_its_own_sequence_in_the_tiles_that_are_read():
    shared, first, second = [300, 5, 6], [130, 131], [7]
    slots, until = [*shared, *first, *shared, *second, 0, 0], [5] * 5 + [9] * 4 + [0, 0]
    cache = KVCache(*jnp.zeros((2, 1, 1, 384, 16)))
    mask, used, count = block_mask(
        AttentionMetadata(jnp.array([3, 4, 8]), 3, jnp.array(slots), jnp.array(until), 9), cache
    )
    seen = [set(np.flatnonzero(row == 0)) for row in np.asarray(mask, np.float32)]
    assert seen == [{*shared, 130}, {*shared, *first}, {*shared, *second}] + [set()] * 61
    assert used[: count[0]].tolist() == [0, 2, 4]


@new_jax
def test_every_kernel_lowers():
    def all_of_them():
        x, places = jnp.zeros((1, 64, 16, 80), jnp.bfloat16), jnp.arange(16)
        out, pullback = jax.vjp(lambda x: flash_attention.attend(x, x, x, jnp.zeros((1, 64), int)), x)
        rows, cache = x.reshape(4, 16, -1), KVCache(*[x.swapaxes(1, 2)] * 2)
        codes = matrices.StreamedMatrix(
            jnp.zeros((1, 64, 1280), jnp.int8), jnp.ones((1, 64, 10), x.dtype), "bfloat16", 0
        )
        attended = decode_attention.attend(
            x[0, :16], cache, 0, block_mask(AttentionMetadata(places, 16, places, places + 1, 16), cache)
        )
        return pullback(out), norm.gradients(rows, jnp.ones(1280), rows), codes.matmul(rows[0]), attended

    assert (
        jax.jit(all_of_them).trace().lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 6
    )


@pytest.fixture
def simulated(monkeypatch):
    """Pallas's interpreter, with plain products: its tensor cores take no factor from registers."""

    def times(a, b):
        return jnp.dot(a.astype(b.dtype), b, preferred_element_type=jnp.float32)

    monkeypatch.setattr(tiles, "row_products", lambda *pairs: [times(a[...], b[...].T) for a, b in pairs])
    for module in tiles, softmax:
        monkeypatch.setattr(
            module, "add_products", lambda *terms: tuple(x + times(a, b[...]) for x, a, b in terms)
        )
    with plgpu.force_gpu_interpret_mode():
        yield


@new_jax
def test_simulated_attention_matches_the_definition(simulated):
    *arrays, _ = (x[:1] for x in inputs(192, 16, jnp.bfloat16))
    segments = np.searchsorted([10, 130, 131], np.arange(192), "right")[None].astype(np.int32)
    expected = out_and_gradients(plain_attention, *(x.astype(jnp.float32) for x in arrays), segments)
    np.testing.assert_allclose(
        out_and_gradients(flash_attention.attend, *arrays, segments), expected, atol=6e-2
    )


@new_jax
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int8])
def test_a_simulated_product_matches_xlas(simulated, monkeypatch, dtype):
    monkeypatch.setattr(matrices, "BLOCKS", 4)  # two parts, each of more runs than are in flight
    random = np.random.default_rng(0)
    x, values = (
        jnp.float32(random.normal(size=(16, 1024))),
        jnp.asarray(random.integers(-128, 128, (2, 128, 1024)), dtype),
    )
    exact = random.choice([-2, -0.5, 0.25, 1], (2, 128, 8))  # scaling by these rounds nothing
    scales = jnp.bfloat16(exact) if dtype == jnp.int8 else None
    actual, expected = (
        kind(values, scales, "bfloat16", 1).matmul(x) for kind in (matrices.StreamedMatrix, Matrix)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


@new_jax
def test_the_simulated_norm_gives_the_derived_gradients(simulated):
    random = np.random.default_rng(0)
    x, dy = np.float32(3 + random.normal(size=(2, 2, 16, 256)))  # two blocks of tokens
    scale, bias = np.float32(random.normal(size=(2, 256)))

    def definition(x, scale, bias):
        return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + bias

    assert "norm_gradients" in str(jax.make_jaxpr(norm.gradients)(x, scale, dy))  # and not XLA's stand-in
    for actual, expected in zip(
        norm.gradients(x, scale, dy), jax.vjp(definition, x, scale, bias)[1](dy), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@new_jax
@pytest.mark.parametrize("queries", [3, 70], ids=["keys shared out", "two tiles of queries"])
def test_simulated_decode_attention_matches_a_softmax_over_each_sequence(simulated, queries):
    random, lengths = np.random.default_rng(0), [30, 100]
    slots = np.int32(random.permutation([*range(64), *range(128, 384)])[:130])  # one tile is never read
    until, places = np.repeat(np.cumsum(lengths), lengths), np.array([29, *range(131 - queries, 130)])
    q = random.normal(size=(queries, 1, 16)).astype(jnp.bfloat16)
    k, v = random.normal(size=(2, 2, 1, 384, 16)).astype(jnp.bfloat16)
    cache = KVCache(jnp.asarray(k), jnp.asarray(v))
    mask = block_mask(AttentionMetadata(*map(jnp.int32, (places, queries, slots, until, 130))), cache)
    actual = decode_attention.attend(jnp.float32(q), cache, 1, mask)
    for n, place in enumerate(places):
        seen = slots[0 if place < 30 else 30 : place + 1]
        weights = scipy.special.softmax(np.float64(k[1, 0, seen]) @ np.float64(q[n, 0]) / 4)
        np.testing.assert_allclose(actual[n, 0], weights @ np.float64(v[1, 0, seen]), atol=1e-2)
