"""Each fast path against the plain one."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from pangu_jax.kernels.choice import CUBLAS_ALONE
from pangu_jax.kernels.cpu.flash_attention import attend as flash_attention
from pangu_jax.kernels.interface import Kernels
from pangu_jax.kernels.tpu.splash_attention import attend as splash_attention
from pangu_jax.kernels.xla import log_sum_exp, norm
from pangu_jax.kernels.xla.attention import cudnn_attention, plain_attention
from pangu_jax.kernels.xla.blocked_attention import blocked_attention
from pangu_jax.model.dropout import Dropout, Site, row_keys
from pangu_jax.model.loss import cross_entropy
from pangu_jax.model.network import PanGu
from partitioning.compiler_options import overlap_options
from tests.models import SMALL


def inputs(length, head_size, dtype=jnp.float32):
    rng = np.random.default_rng(0)
    q, k, v, d_out = (jnp.asarray(rng.normal(size=(2, length, 2, head_size)), dtype) for _ in range(4))
    return q, k, v, d_out, np.cumsum(rng.random((2, length)) < 4 / length, axis=1, dtype=np.int32)


def out_and_gradients(attention, q, k, v, d_out, segments, **dropout):
    @jax.jit
    def run(q, k, v):
        out, pullback = jax.vjp(lambda *qkv: attention(*qkv, segments, **dropout), q, k, v)
        return jnp.stack([out, *pullback(d_out)]).astype(jnp.float32)

    return run(q, k, v)


KERNELS = [
    pytest.param(partial(blocked_attention, block=16), 41, 8, jnp.float32, 1e-5, id="blocked"),
    pytest.param(flash_attention, 208, 48, jnp.float32, 1e-5, id="flash"),
    pytest.param(partial(splash_attention, interpret=True), 384, 80, jnp.float32, 1e-5, id="splash"),
    pytest.param(cudnn_attention, 512, 80, jnp.bfloat16, 6e-2, id="cudnn", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("attention, length, head_size, dtype, tolerance", KERNELS)
def test_attention_matches_the_definition_and_keeps_documents_apart(
    attention, length, head_size, dtype, tolerance
):
    q, k, v, d_out, segments = inputs(length, head_size, dtype)
    actual = out_and_gradients(attention, q, k, v, d_out, segments)
    expected = out_and_gradients(
        plain_attention, *(x.astype(jnp.float32) for x in (q, k, v, d_out)), segments
    )
    np.testing.assert_allclose(actual, expected, atol=tolerance)

    first = segments == segments[:, :1]
    assert first.any() and not first.all()
    changed = (jnp.where(first[..., None, None], 3 * x, x) for x in (q, k, v))
    np.testing.assert_array_equal(attention(*changed, segments)[~first], attention(q, k, v, segments)[~first])


def test_blocked_attention_drops_the_same_weights_as_the_definition():
    arrays = inputs(41, 8)
    dropout = Dropout.at(0.3, row_keys(0, 1, 2), 0, Site.ATTENTION_WEIGHTS, offset=0)
    expected = out_and_gradients(plain_attention, *arrays, dropout=dropout)
    actual = out_and_gradients(partial(blocked_attention, block=16), *arrays, dropout=dropout)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert np.abs(expected - out_and_gradients(plain_attention, *arrays)).max() > 0.1


def test_this_jax_knows_every_option_that_a_gpu_step_sets():
    options = overlap_options("gpu", 9) | CUBLAS_ALONE
    assert jax.jit(jnp.negative, compiler_options=options)(1) == -1
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_gpu_no_such_option"):
        jax.jit(jnp.negative, compiler_options={"xla_gpu_no_such_option": True})(1)


def test_dropout_masks_are_fair_independent_and_repeatable():
    def kept(seed=0, step=1, layer=0, site=Site.FFN_OUT):
        dropout = Dropout.at(0.1, row_keys(seed, step, 2), layer, site, offset=0)
        return np.asarray(dropout.activations(jnp.ones((2, 256, 256))))

    base = kept()
    np.testing.assert_array_equal(base, kept())
    assert set(np.unique(base)) == {0, np.float32(1 / 0.9)}
    assert (base == 0).mean() == pytest.approx(0.1, abs=0.003)
    others = kept(seed=1), kept(step=2), kept(layer=1), kept(site=Site.ATTENTION_OUT)
    for other in (*others, base[::-1], np.roll(base, 1, 1), np.roll(base, 1, 2)):  # other rows and neighbours
        assert abs(np.corrcoef(base.ravel(), other.ravel())[0, 1]) < 0.015


def test_the_loss_in_blocks_matches_the_whole_and_never_holds_all_logits():
    rng = np.random.default_rng(0)
    model = PanGu(replace(SMALL, vocab_size=5000), kernels=Kernels(logit_rows=32))
    table, hidden = rng.normal(size=(5000, 4)).astype("f"), rng.normal(size=(3, 333, 4)).astype("f")
    targets, weights = rng.integers(0, 5000, (3, 333)), rng.random((3, 333), "f")

    def whole(table, hidden):
        logprobs = jax.nn.log_softmax(hidden @ table.T)
        return -(jnp.take_along_axis(logprobs, targets[..., None], -1)[..., 0] * weights).sum()

    blocked = jax.value_and_grad(lambda *x: cross_entropy(model, *x, targets, weights), (0, 1))
    compiled = jax.jit(blocked).lower(table, hidden).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < targets.size * 5000 * 4 / 5
    actual, expected = compiled(table, hidden), jax.jit(jax.value_and_grad(whole, (0, 1)))(table, hidden)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), actual, expected)


@pytest.mark.parametrize("kernel", [log_sum_exp.in_one_pass, log_sum_exp.in_two_passes])
def test_log_sum_exp_of_large_small_and_hidden_logits(kernel):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(4, 300)) * [[1], [30], [1e4], [1]] + [[0], [-500], [0], [500]])
    x[rng.random(x.shape) < 0.5] = -np.inf
    np.testing.assert_allclose(kernel(x), scipy.special.logsumexp(np.float64(x), 1), rtol=1e-6)
    assert kernel(jnp.full((1, 5), -jnp.inf)) < -1e30  # a shard that holds only padding


def test_the_norms_gradients_are_the_derived_ones():
    rng = np.random.default_rng(0)
    x, dy = np.float32(3 + rng.normal(size=(2, 2, 5, 24)))
    scale, bias = np.float32(rng.normal(size=(2, 24)))

    def definition(x, scale, bias):
        return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + bias

    actual, expected = (
        jax.vjp(f, x, scale, bias)[1](dy) for f in (norm.layer_norm_with(norm.gradients), definition)
    )
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=2e-5)
