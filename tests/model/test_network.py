import json
from dataclasses import replace

import jax
import numpy as np
import pytest

from input_pipeline.dataset.rows import Rows, pack
from pangu_jax.config import Config, ModelConfig
from pangu_jax.config.files import load_config
from pangu_jax.config.overrides import override
from pangu_jax.model.network import Layout, PanGu
from pangu_jax.model.weights import flax_variables, stored_shapes
from tests import reference
from tests.models import (
    assert_tensors_agree,
    gathered,
    loss_and_gradients,
    packed_rows,
    placed,
    small_config,
    trainer_for,
)

VARIANTS = ["before_query", "after_query"]


def logits_of(model, weights, rows):
    layout = Layout(rows.positions, rows.segments)
    return np.asarray(jax.jit(model.apply)(flax_variables(weights), rows.ids, layout))


@pytest.mark.parametrize("final_norm", VARIANTS)
def test_logits_loss_and_gradients_match_the_float64_reference(final_norm):
    config = small_config(model__final_norm=final_norm, model__num_layers=3)
    trainer, weights = trainer_for(config), reference.random_weights(config.model)
    rows = packed_rows(config.model, 2)
    expected = [
        reference.row_logits(config.model, weights, *row)
        for row in zip(rows.ids, rows.positions, strict=True)
    ]
    for model in (PanGu(config.model), trainer.model):
        np.testing.assert_allclose(logits_of(model, weights, rows), expected, atol=2e-5)

    loss, gradients = loss_and_gradients(trainer, weights, rows)
    assert loss == pytest.approx(reference.loss(config.model, weights, rows), abs=1e-5)
    rng = np.random.default_rng(0)
    for name, weight in weights.items():  # each tensor's slope along a random line, by central differences
        nudge = rng.normal(size=weight.shape) * 1e-6
        above, below = (
            reference.loss(config.model, weights | {name: weight + x}, rows) for x in (nudge, -nudge)
        )
        assert (gradients[name] * nudge).sum() * 1e6 == pytest.approx((above - below) / 2e-6, abs=1e-5), name


def in_our_names(archive, shape, prefix=""):
    """The authors' 2021 names, written out apart from the importer's table."""
    find = {name.removeprefix(prefix): archive[name] for name in archive.files if name.startswith(prefix)}
    before = shape.final_norm == "before_query"
    positions = (
        "backbone.position_embedding" if before else "backbone.pangu_alpha_embedding.position_embedding"
    )
    ours = {
        "word_embedding": find["backbone.word_embedding.embedding_table" if before else "embedding_table"],
        "position_embedding": find[f"{positions}.embedding_table"],
        "query_embedding": find["backbone.top_query_embedding.embedding_table"],
    }
    norms = {"final_norm": "backbone.layernorm"}
    linears = {"query": "attention.dense1", "key": "attention.dense2", "value": "attention.dense3"}
    linears |= {
        "attention_out": "attention.projection",
        "ffn_up": "output.mapping",
        "ffn_down": "output.projection",
    }
    for n in range(shape.num_layers):
        block = "backbone.top_query_layer" if before and n == shape.num_layers - 1 else f"backbone.blocks.{n}"
        norms |= {
            f"layers.{n}.attention_norm": f"{block}.layernorm1",
            f"layers.{n}.ffn_norm": f"{block}.layernorm2",
        }
        for name, theirs in linears.items():
            kernel = find[f"{block}.{theirs}.weight"]
            ours[f"layers.{n}.{name}.kernel"] = kernel.T if "dense" in theirs else kernel
            ours[f"layers.{n}.{name}.bias"] = find[f"{block}.{theirs}.bias"]
    for name, theirs in norms.items():
        ours |= {f"{name}.scale": find[f"{theirs}.gamma"], f"{name}.bias": find[f"{theirs}.beta"]}
    return ours


@pytest.mark.parametrize("final_norm", VARIANTS)
def test_logits_loss_and_gradients_match_the_authors_code(shared, final_norm):
    folder = shared / "golden" / f"norm_{final_norm}"
    shape = ModelConfig(**json.loads((folder / "shape.json").read_text()), dropout=0.0)
    golden, weights = np.load(folder / "expected.npz"), in_our_names(np.load(folder / "weights.npz"), shape)
    ids, positions = golden["input_ids"], golden["positions"]
    rows = Rows(ids[:, :-1], ids[:, 1:], positions, np.cumsum(positions == 0, 1), golden["loss_mask"])
    trainer = trainer_for(override(Config(model=shape), {"train.dtype": "float32"}))

    actual = logits_of(trainer.model, weights, rows)
    np.testing.assert_allclose(actual, golden["logits"].reshape(actual.shape), atol=1e-4)
    loss, gradients = loss_and_gradients(trainer, weights, rows)
    assert loss == pytest.approx(golden["loss"].item(), abs=1e-5)
    assert_tensors_agree(gradients, in_our_names(golden, shape, "grad/"), 1e-4)


def test_changing_one_packed_document_leaves_the_next_alone():
    config = small_config()
    trainer = trainer_for(config)
    second = [20, 21, 22, 23, 24, 9]
    rows = pack(
        [np.array([*first, 9, *second]) for first in ([11, 12, 13], [50, 60, 70])], 16, end_id=9, pad_id=6
    )
    one, other = logits_of(trainer.model, reference.random_weights(config.model), rows)
    np.testing.assert_array_equal(one[4:9], other[4:9])
    assert np.abs(one[:4] - other[:4]).max() > 0.1


def test_first_weights_follow_the_paper():
    config = small_config(model__hidden_size=128, model__ffn_size=256, model__num_layers=2)
    trainer = trainer_for(config)
    weights = gathered(trainer, trainer.initial_state().weights)
    for name, weight in weights.items():
        if weight.ndim == 1:
            assert (weight == name.endswith("scale")).all(), name
        else:
            onto_residual = "attention_out" in name or "ffn_down" in name
            assert weight.std() == pytest.approx(0.01 if onto_residual else 0.02, rel=0.05), name
    assert len({weight.flat[0] for weight in weights.values() if weight.ndim == 2}) == 3 + 2 * 6


@pytest.mark.parametrize("name, billions", [("350m", 0.35), ("2.6b", 2.6), ("13b", 12.8), ("200b", 207)])
def test_shipped_shapes_have_the_published_sizes(name, billions):
    count = sum(np.prod(shape) for shape in stored_shapes(load_config(name).model).values())
    assert float(f"{count / 1e9:.{3 if billions > 10 else 2}g}") == billions


@pytest.mark.parametrize("field", ["dropout", "attention_dropout"])
def test_each_kind_of_dropout_changes_training_and_not_validation(field):
    config = small_config(model__num_layers=2)
    weights, rows = reference.random_weights(config.model), packed_rows(config.model, 2)
    without = reference.loss(config.model, weights, rows)
    trainer = trainer_for(replace(config, model=replace(config.model, **{field: 0.3})))
    assert abs(loss_and_gradients(trainer, weights, rows)[0] - without) > 1e-3
    validation = trainer.summed_loss(placed(trainer, weights), rows) / rows.weights.sum()
    assert float(validation) == pytest.approx(without, abs=1e-5)
