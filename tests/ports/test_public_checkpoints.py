"""The forms in which other people have published PanGu-α: MindFormers' files, and padded vocabularies."""

import dataclasses
import json

import numpy as np
import pytest
from etils import epath
from safetensors.numpy import load_file, save_file

from ascend_bridge.runner.layout import WHOLE, Layout
from ascend_bridge.strategy import stage_file
from input_pipeline.io.errors import UserError
from input_pipeline.tokenizer.tokenizer import Tokenizer
from pangu_jax.ports.huggingface import export_hf
from pangu_jax.ports.importing import import_weights
from pangu_jax.ports.mindspore import BEFORE_QUERY
from pangu_jax.storage.model_folder import open_model
from tests import commands
from tests.ascend_bridge.runs import assert_identical
from tests.inference.models import small_tokenizer
from tests.models import SMALL
from tests.ports.checkpoints import ckpt_bytes, needs_torch, random_model

WORDS, POSITIONS, QUERIES = (
    f"backbone.{name}_embedding.embedding_table" for name in ("word", "position", "top_query")
)
# As MindFormers' model saves its embeddings, and as its convert_weight.py does.
TRAINED = {name: name.replace("backbone.", "backbone.embedding.") for name in (WORDS, POSITIONS)}
CONVERTED = {
    WORDS: "word_embedding_table",
    POSITIONS: "position_embedding_table",
    QUERIES: "query_embedding_table",
}


@pytest.fixture
def model(tmp_path):
    return random_model(tmp_path / "model", SMALL)


def in_mindspore(model, renames):
    return {renames.get(name, name): x.read() for name, x in BEFORE_QUERY.exported(model).items()}


@pytest.mark.parametrize("renames", [TRAINED, CONVERTED])
def test_mindformers_files_import_without_their_kv_cache_and_moments(model, tmp_path, renames):
    tensors = in_mindspore(model, renames)
    tensors |= {f"{state}.{name}": x for name, x in tensors.items() for state in ("exp_avg", "adam_v")}
    for layer in ("blocks.0", "top_query_layer"):
        tensors |= {
            f"backbone.{layer}.{kind}_past": np.zeros((1, 4, 8, 16), "f2") for kind in ("key", "value")
        }
    (tmp_path / "pangualpha.ckpt").write_bytes(ckpt_bytes(tensors | {"global_step": np.ones(1, "f4")}))
    import_weights("mindspore", tmp_path / "pangualpha.ckpt", tmp_path / "back", num_heads=4)
    back = open_model(tmp_path / "back")
    assert back.config.final_norm == "before_query"
    assert_identical(back.weights, model.weights)


def test_the_final_norm_is_asked_for_only_where_the_file_cannot_tell(model, tmp_path, caplog):
    for name, renames in (("mindformers", TRAINED), ("authors", {})):
        (tmp_path / f"{name}.ckpt").write_bytes(ckpt_bytes(in_mindspore(model, renames)))
    import_weights("mindspore", tmp_path / "mindformers.ckpt", tmp_path / "guessed", num_heads=4)
    assert "pass --final_norm=after_query" in caplog.text
    flags = "import", "--from=mindspore", "--num_heads=4", "--final_norm=after_query"
    commands.here(*flags, f"--source={tmp_path / 'mindformers.ckpt'}", f"--out={tmp_path / 'told'}")
    assert open_model(tmp_path / "told").config.final_norm == "after_query"
    with pytest.raises(SystemExit, match="--final_norm=after_query is wrong"):
        commands.here(*flags, f"--source={tmp_path / 'authors.ckpt'}", f"--out={tmp_path / 'wrong'}")


@pytest.mark.parametrize("stages, final_norm", [(1, "before_query"), (2, "after_query")])
def test_mindformers_rank_files_show_the_final_norm_by_their_stages(model, tmp_path, stages, final_norm):
    tensors = list(in_mindspore(model, TRAINED).items())
    (source := tmp_path / "ranks").mkdir()
    (source / "strategy").mkdir()
    for stage in range(stages):
        own = dict(tensors[stage::stages])
        layouts = {name: Layout((1,), (WHOLE,) * x.ndim) for name, x in own.items()}
        (source / f"strategy/stage_{stage}.ckpt").write_bytes(stage_file(stage, layouts))
        (source / f"pangualpha_{stage}.ckpt").write_bytes(ckpt_bytes(own))
    import_weights("mindspore", source, tmp_path / "back", num_heads=4)
    assert open_model(tmp_path / "back").config.final_norm == final_norm
    assert_identical(open_model(tmp_path / "back").weights, model.weights)


def with_tokenizer(folder, tokenizer):
    config = dataclasses.replace(SMALL, num_layers=1, vocab_size=tokenizer.vocab_size)
    model = random_model(folder / "model", config, tokenizer)
    export_hf(model, epath.Path(folder / "hf"))
    return model


def padded(table, rows):
    return np.concatenate([table, np.ones((rows - len(table), table.shape[1]), table.dtype)])


def pad_hf(folder, rows):
    tensors = load_file(folder / "model.safetensors")
    tensors["transformer.wte.weight"] = tensors["lm_head.weight"] = padded(
        tensors["transformer.wte.weight"], rows
    )
    save_file(tensors, folder / "model.safetensors")


def test_the_public_13b_ports_vocabulary_of_40064_imports_as_40000(shared, tmp_path):
    model = with_tokenizer(tmp_path, Tokenizer.load(shared / "released/vocab.model"))
    pad_hf(source := tmp_path / "hf", 40_064)
    (source / "tokenizer.model").rename(source / "vocab.model")
    config = {"model_type": "pangu", "num_heads": 4, "num_layers": 1, "vocab_size": 40_064, "pad_token_id": 6}
    (source / "config.json").write_text(json.dumps(config))
    import_weights("hf", source, tmp_path / "back")
    back = open_model(tmp_path / "back")
    assert (back.config.vocab_size, back.end_id, back.pad_id) == (40_000, 9, 6)
    assert_identical(back.weights, model.weights)


@pytest.mark.parametrize("framework", ["hf", "mindspore"])
@pytest.mark.parametrize(
    "multiple, more, is_padding", [(64, 0, True), (1024, 0, True), (64, 1, False), (1024, 1024, False)]
)
def test_only_rows_that_round_the_vocabulary_up_are_dropped(tmp_path, framework, multiple, more, is_padding):
    model = with_tokenizer(tmp_path, small_tokenizer())
    rows = (model.config.vocab_size // multiple + 1) * multiple + more
    pad_hf(source := tmp_path / "hf", rows)
    if framework == "mindspore":
        tensors = in_mindspore(model, {})
        (source := source / "model.ckpt").write_bytes(
            ckpt_bytes(tensors | {WORDS: padded(tensors[WORDS], rows)})
        )
    if is_padding:
        import_weights(framework, source, tmp_path / "back", num_heads=4)
        assert_identical(open_model(tmp_path / "back").weights, model.weights)
    else:
        with pytest.raises(UserError, match=f"the word embedding has {rows:,} rows"):
            import_weights(framework, source, tmp_path / "back", num_heads=4)


@needs_torch[0]
@needs_torch[1]
def test_the_rows_of_added_tokens_are_not_taken_for_padding(load, tmp_path):
    with_tokenizer(tmp_path, small_tokenizer())
    tokenizer, network = load("AutoTokenizer", tmp_path / "hf"), load("AutoModelForCausalLM", tmp_path / "hf")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|user|>"]})
    network.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64, mean_resizing=False)
    for part in (tokenizer, network):
        part.save_pretrained(tmp_path / "tuned")
    with pytest.raises(UserError, match=r"adds <\|user\|> to the vocabulary"):
        import_weights("hf", tmp_path / "tuned", tmp_path / "back")


def test_unscaled_attention_is_refused(model, tmp_path):
    export_hf(model, epath.Path(source := tmp_path / "hf"))
    (source / "config.json").write_text(json.dumps({"num_heads": 4, "scale_attn_weights": False}))
    with pytest.raises(UserError, match="scale_attn_weights"):
        import_weights("hf", source, tmp_path / "back")
