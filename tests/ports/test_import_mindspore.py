import json

import numpy as np
import pytest
from etils import epath

from ascend_bridge.released import TABLE_FILES
from ascend_bridge.strategy import read_strategy
from input_pipeline.io.errors import UserError
from input_pipeline.io.tensors import LazyTensor
from pangu_jax.config import ModelConfig
from pangu_jax.model.weights import stored_shapes
from pangu_jax.ports.importing import import_weights
from pangu_jax.ports.mindspore import BEFORE_QUERY
from pangu_jax.storage.model_folder import StoredModel, open_model
from tests import commands
from tests.ascend_bridge.runs import assert_identical
from tests.ports.checkpoints import ckpt_bytes, jax_logits


def import_command(source, out, *flags):
    return "import", "--from=mindspore", f"--source={source}", f"--out={out}", *flags


@pytest.mark.parametrize("variant", ["norm_before_query", "norm_after_query"])
def test_golden_checkpoints_give_the_authors_logits(shared, tmp_path, variant):
    golden = shared / "golden" / variant
    commands.succeeds(*import_command(golden / "model.ckpt", tmp_path / "model", "--num_heads=4"))
    model, expected = open_model(tmp_path / "model"), np.load(golden / "expected.npz")
    assert json.loads((golden / "shape.json").read_text()).items() <= vars(model.config).items()
    logits = jax_logits(model, expected["input_ids"][:, :-1], expected["positions"])
    assert np.abs(logits - expected["logits"]).max() < 1e-4


def test_the_golden_text_model_gives_the_authors_ids_scores_and_greedy_text(shared, tmp_path):
    golden, out = shared / "golden/text", tmp_path / "model"
    commands.succeeds(
        *import_command(
            golden / "model.ckpt", out, "--num_heads=2", f"--tokenizer={shared}/released/vocab.model"
        )
    )
    texts = tmp_path / "texts.jsonl"
    expected = [json.loads(line) for line in (golden / "expected.jsonl").read_text().splitlines()]
    texts.write_text("".join(json.dumps({"text": line["text"]}) + "\n" for line in expected))
    given = f"--model={out}", f"--input={texts}"
    scores = commands.succeeds("score", *given).stdout.splitlines()
    greedy = commands.succeeds(
        "generate", *given, "--temperature=0", "--max_tokens=12", "--json"
    ).stdout.splitlines()
    for wanted, score, text in zip(expected, map(json.loads, scores), map(json.loads, greedy), strict=True):
        assert (score["ids"], text["ids"]) == (wanted["ids"], wanted["greedy_ids"])
        assert score["logprobs"] == pytest.approx(wanted["logprobs"], abs=1e-4)


@pytest.fixture
def authors(shared):
    return dict(np.load(shared / "golden/norm_before_query/weights.npz"))


MAPPING = "backbone.blocks.1.output.mapping.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(MAPPING), f"lacks {MAPPING}"),
        (lambda tensors: tensors.update({"backbone.gate": np.ones(1, "f4")}), "holds backbone.gate"),
        (lambda tensors: tensors.update({MAPPING: tensors[MAPPING].T}), rf"{MAPPING} has shape \[256, 64\]"),
    ],
)
def test_a_wrong_tensor_is_named_and_leaves_nothing(authors, tmp_path, change, message):
    change(authors)
    (tmp_path / "model.ckpt").write_bytes(ckpt_bytes(authors))
    with pytest.raises(UserError, match=message):
        import_weights("mindspore", tmp_path / "model.ckpt", tmp_path / "out", num_heads=4)
    assert not (tmp_path / "out").exists()


def test_a_trainers_moments_and_counters_are_left_behind(authors, tmp_path):
    extras = {f"adam_m.{name}": x for name, x in authors.items()} | {"scale_sense": np.ones(1, "f4")}
    (tmp_path / "model.ckpt").write_bytes(ckpt_bytes(authors | extras))
    import_weights("mindspore", tmp_path / "model.ckpt", tmp_path / "out", num_heads=4)
    assert np.array_equal(open_model(tmp_path / "out").weights["layers.1.ffn_up.kernel"], authors[MAPPING])


def test_the_command_refuses_cleanly(shared, tmp_path):
    source, out = shared / "golden/norm_before_query/model.ckpt", tmp_path / "out"
    (tmp_path / "cut.ckpt").write_bytes(source.read_bytes()[:-100])
    assert "cut.ckpt is truncated" in commands.refused(
        *import_command(tmp_path / "cut.ckpt", out, "--num_heads=4")
    )
    assert "pass --num_heads=N" in commands.refused(*import_command(source, out))
    with pytest.raises(UserError, match="--num_heads=5 does not divide"):
        import_weights("mindspore", source, out, num_heads=5)
    with pytest.raises(UserError, match="tokenizer has 40,000 tokens, but the word embedding has 256"):
        import_weights("mindspore", source, out, 4, tokenizer_file=shared / "released/vocab.model")
    assert not out.exists()


@pytest.mark.parametrize(("layers", "width", "heads"), [(32, 2560, 32), (40, 5120, 40), (64, 16384, 128)])
def test_a_published_shape_gives_its_head_count_and_refuses_another(layers, width, heads):
    shape = ModelConfig(
        num_layers=layers,
        hidden_size=width,
        ffn_size=4 * width,
        num_heads=heads,
        seq_len=1024,
        vocab_size=40_000,
        final_norm="before_query",
    )
    unread = {name: LazyTensor(size, np.dtype("f4"), None) for name, size in stored_shapes(shape).items()}
    tensors = BEFORE_QUERY.exported(StoredModel(shape, None, None, None, unread))
    for flag in (None, heads):
        assert (
            BEFORE_QUERY.imported(tensors, "file", final_norm="before_query", num_heads=flag).config == shape
        )
    with pytest.raises(UserError, match=f"--num_heads=64 is wrong.* has {heads} heads"):
        BEFORE_QUERY.imported(tensors, "file", final_norm="before_query", num_heads=64)


@pytest.fixture
def released(shared, authors, tmp_path):
    """The golden model as the authors release one, on a mesh of 4 × 2 in place of 64 × 8."""
    real = read_strategy(epath.Path(shared / "released/pangu_alpha_2.6B_ckpt_strategy.ckpt"))
    layouts = {name: real[name].layout for name in authors}
    items = {
        name: {
            "dev_matrix": [4, 2],
            "tensor_map": x.tensor_map,
            "opt_weight_shard_step": 2,
            "opt_weight_shard_size": x.shard_size,
        }
        for name, x in layouts.items()
    }
    folder = tmp_path / "released"
    folder.mkdir()
    (folder / "strategy.json").write_text(json.dumps({"parallel_layout_item": items}))
    for name, file in TABLE_FILES.items():
        np.save(folder / file, authors[name])
    for data, tensor in np.ndindex(4, 2):
        pieces = {
            name: np.split(np.split(x, 2, layouts[name].tensor_map.index(0))[tensor], 4)[data]
            if layouts[name].shard_size
            else x
            for name, x in authors.items()
            if name not in TABLE_FILES
        }
        (folder / f"filerted_{2 * data + tensor}.ckpt").write_bytes(ckpt_bytes(pieces))
    return folder


def test_the_released_layout_imports_exactly(shared, released, tmp_path):
    commands.succeeds(
        *import_command(released, tmp_path / "ranks", "--num_heads=4", f"--strategy={released}/strategy.json")
    )
    import_weights(
        "mindspore", shared / "golden/norm_before_query/model.ckpt", tmp_path / "whole", num_heads=4
    )
    assert_identical(open_model(tmp_path / "ranks").weights, open_model(tmp_path / "whole").weights)


@pytest.mark.parametrize(
    ("file", "keep", "message"),
    [
        ("filerted_3.ckpt", None, "no file for rank 3"),
        ("filerted_7.ckpt", -9, "filerted_7.ckpt is truncated"),
        ("word_embedding.npy", None, "lacks word_embedding.npy"),
        ("top_query_embedding.npy", -9, "top_query_embedding.npy is truncated"),
        ("strategy.json", None, "pass --strategy=FILE"),
        ("strategy.json", -9, "strategy.json is truncated"),
    ],
)
def test_a_missing_or_cut_file_of_a_release_is_named(released, tmp_path, file, keep, message):
    content = (released / file).read_bytes()
    (released / file).unlink()
    if keep:
        (released / file).write_bytes(content[:keep])
    with pytest.raises(UserError, match=message):
        import_weights("mindspore", released, tmp_path / "out", num_heads=4)
    assert not (tmp_path / "out").exists()
