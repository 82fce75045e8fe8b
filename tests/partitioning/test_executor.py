"""What the executor really runs, keeps and sends."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from pangu_jax.kernels.interface import Kernels
from pangu_jax.training import step
from pangu_jax.training.compile_only import compile_step
from partitioning.plan import Plan
from tests import reference
from tests.models import packed_rows, placed, small_config, trainer_for


def counted(matmul, calls):
    """A matmul that reports from the device each time that it runs forward. Its gradient does not report."""

    def report(y):
        calls.append(1)
        return y

    @jax.custom_jvp
    def tap(y):  # pure, so that the compiler drops it where it drops the product
        return jax.pure_callback(report, jax.ShapeDtypeStruct(y.shape, y.dtype), y)

    tap.defjvp(lambda primals, tangents: (tap(*primals), *tangents))
    return lambda x, kernel: tap(matmul(x, kernel))


@pytest.mark.parametrize("recompute, products", [("none", 6), ("selective", 6), ("full", 11)])
def test_only_full_recomputation_runs_a_second_forward_pass(monkeypatch, recompute, products):
    calls, config = [], small_config(train__batch_size=4, model__dropout=0.1)
    monkeypatch.setattr(step, "training_kernels", lambda *_: Kernels(matmul=counted(Kernels().matmul, calls)))
    trainer = trainer_for(config, Plan(pipeline=2, interleave=2, microbatches=4, recompute=recompute))
    weights = placed(trainer, reference.random_weights(config.model))
    jax.block_until_ready(jax.jit(trainer.gradients)(weights, packed_rows(config.model, 4), 1, 1.0))
    # A layer has six products. The last one's value is not needed for any gradient, so it is never redone.
    assert len(calls) == products * config.model.num_layers * 4


@pytest.mark.slow
@pytest.mark.parametrize("recompute", ["none", "selective"])
def test_memory_holds_no_weights_for_each_microbatch_in_flight(recompute):
    def memory(microbatches):
        config = small_config(model__hidden_size=512, model__ffn_size=2048, train__batch_size=microbatches)
        plan = Plan(pipeline=4, microbatches=microbatches, recompute=recompute)
        return compile_step(config, plan, "cpu").memory_gib * 2**30

    layer_bytes = 12 * 512**2 * 4
    one, eight, many = memory(1), memory(8), memory(64)
    assert eight - one < layer_bytes / 2  # six more passes wait, and all of them weigh less than one layer
    assert many - eight < layer_bytes / 100


@pytest.mark.parametrize("pipeline", [1, 2])
def test_gradients_cross_the_data_axis_once_a_step_under_a_pipeline(pipeline):
    plan = Plan(data=4, pipeline=pipeline, microbatches=2, optimizer_shard=True)
    sent = compile_step(small_config(), plan, "cpu").collectives
    across_data = [collective for collective in sent if collective.group_size == 4]
    assert across_data and any(collective.in_loop for collective in across_data) == (pipeline == 1)


def test_optimizer_sharding_splits_weights_and_moments():
    def bytes_a_device(plan):
        trainer = trainer_for(small_config(model__hidden_size=256), plan)
        shards = jax.tree.map(
            lambda x, at: 4 * np.prod(at.shard_shape(x.shape)), trainer.state_shapes, trainer.state_shardings
        )
        return sum(jax.tree.leaves(shards))

    whole = Plan(data=8)
    assert bytes_a_device(replace(whole, optimizer_shard=True)) == pytest.approx(
        bytes_a_device(whole) / 8, rel=0.03
    )


def test_copies_of_one_row_get_masks_of_their_own():
    config = small_config(model__dropout=0.1, model__num_layers=2, train__batch_size=4)
    trainer = trainer_for(config, Plan(data=2, microbatches=2))
    weights, gradients = placed(trainer, reference.random_weights(config.model)), jax.jit(trainer.gradients)
    rows = jax.tree.map(lambda x: np.repeat(x, 4, axis=0), packed_rows(config.model, 1))

    def loss_of_each():
        alone = (rows._replace(weights=rows.weights * only[:, None]) for only in np.eye(4, dtype="f"))
        return [float(gradients(weights, one, 1, 1.0)[0]) for one in alone]

    assert len(set(loss_of_each())) == 4 and loss_of_each() == loss_of_each()
