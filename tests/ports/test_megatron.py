import argparse
import dataclasses
import random
import shutil

import ml_dtypes
import numpy as np
import pytest
from etils import epath

from input_pipeline.io.errors import UserError
from pangu_jax.ports.importing import import_weights
from pangu_jax.ports.megatron import export_megatron
from pangu_jax.storage.model_folder import open_model
from tests import commands
from tests.ascend_bridge.runs import assert_identical
from tests.models import SMALL
from tests.ports.checkpoints import needs_torch, random_model

pytestmark = needs_torch


def megatron_logits(folder, ids, positions, num_heads):
    """As Megatron runs it: each rank works on its own file, and the ranks' results are added or joined."""
    import torch
    from torch.nn import functional

    ranks = [torch.load(file)["model"]["language_model"] for file in sorted(folder.glob("*/mp_rank_*/*.pt"))]
    layers = [rank["transformer"] for rank in ranks]
    ids, positions = torch.from_numpy(ids).long(), torch.from_numpy(positions).long()
    place = torch.arange(ids.shape[1])
    hidden = (place > place[:, None]) | (place < (place - positions)[:, None, :, None])

    def norm(name, x):
        return functional.layer_norm(
            x, x.shape[-1:], layers[0][f"{name}.weight"], layers[0][f"{name}.bias"], 1e-5
        )

    def column(own, name, x):
        return functional.linear(x, own[f"{name}.weight"], own[f"{name}.bias"])

    def row(name, parts):
        products = (functional.linear(x, own[f"{name}.weight"]) for own, x in zip(layers, parts, strict=True))
        return sum(products) + layers[-1][f"{name}.bias"]

    def attend(own, name, asking, x):
        inputs = {"query": asking, "key": x, "value": x}
        q, k, v = (
            column(own, f"{name}.attention.{part}", y).unflatten(-1, (num_heads // len(ranks), -1))
            for part, y in inputs.items()
        )
        scores = torch.einsum("bthk,bshk->bhts", q, k) / q.shape[-1] ** 0.5
        return torch.einsum("bhts,bshk->bthk", scores.masked_fill(hidden, -torch.inf).softmax(-1), v).flatten(
            2
        )

    def layer(name, x, query=None):
        normed = norm(f"{name}.input_layernorm", x)
        asking = normed if query is None else query
        x = x + row(f"{name}.attention.dense", [attend(own, name, asking, normed) for own in layers])
        normed = norm(f"{name}.post_attention_layernorm", x)
        wide = [
            functional.gelu(column(own, f"{name}.mlp.dense_h_to_4h", normed), approximate="tanh")
            for own in layers
        ]
        return x + row(f"{name}.mlp.dense_4h_to_h", wide)

    tables = [rank["embedding"]["word_embeddings"]["weight"] for rank in ranks]
    x = torch.cat(tables)[ids] + ranks[0]["embedding"]["position_embeddings"]["weight"][positions]
    for number in range(sum(key.startswith("layers.") and key.endswith("key.bias") for key in layers[0])):
        x = layer(f"layers.{number}", x)
    query = ranks[-1]["topQueryEmbedding"]["top_query_embeddings"]["weight"][positions]
    x = layer("topQueryLayer", norm("final_layernorm", x), query)
    return torch.cat([functional.linear(x, table) for table in tables], -1).numpy()


@pytest.mark.parametrize("tensor", [1, 2, 4])
def test_an_independent_forward_pass_over_the_files_gives_the_golden_logits(shared, tmp_path, tensor):
    golden, out = shared / "golden/norm_before_query", tmp_path / "megatron"
    import_weights("mindspore", golden / "model.ckpt", tmp_path / "model", num_heads=4)
    commands.succeeds(
        "export",
        "--to=megatron",
        f"--model={tmp_path / 'model'}",
        f"--out={out}",
        f"--config.parallel.tensor={tensor}",
    )
    assert len(list(out.glob("release/mp_rank_*"))) == tensor
    expected = np.load(golden / "expected.npz")
    logits = megatron_logits(out, expected["input_ids"][:, :-1], expected["positions"], num_heads=4)
    assert np.abs(logits - expected["logits"]).max() < 1e-4


@pytest.mark.parametrize(("tensor", "dtype"), [(1, np.float32), (2, np.float16), (4, ml_dtypes.bfloat16)])
def test_round_trip_is_exact_with_a_vocabulary_that_needs_padding(tmp_path, tensor, dtype):
    model = random_model(tmp_path / "model", SMALL, dtype=dtype)
    export_megatron(model, epath.Path(tmp_path / "megatron"), tensor)
    import_weights("megatron", tmp_path / "megatron", tmp_path / "back")
    back = open_model(tmp_path / "back")
    assert (back.config, back.end_id, back.pad_id) == (model.config, model.end_id, model.pad_id)
    assert_identical(back.weights, model.weights)


def test_a_trainers_checkpoint_with_its_flags_and_random_state_imports(shared, tmp_path):
    import torch

    model = random_model(tmp_path / "model", dataclasses.replace(SMALL, vocab_size=40_000, dropout=0.1))
    export_megatron(model, epath.Path(tmp_path / "ours"), 1)
    content = torch.load(tmp_path / "ours/release/mp_rank_00/model_optim_rng.pt")
    words = content["model"]["language_model"]["embedding"]["word_embeddings"]
    words["weight"] = torch.cat([words["weight"], torch.ones(64, 32)])
    flags = argparse.Namespace(num_attention_heads=4, model_parallel_size=1, params_dtype=torch.float16)
    content |= {"args": flags, "np_rng_state": np.random.get_state(), "random_rng_state": random.getstate()}
    (file := tmp_path / "theirs/iter_0076000/mp_rank_00/model_optim_rng.pt").parent.mkdir(parents=True)
    torch.save(content, file)
    (tmp_path / "theirs/latest_checkpointed_iteration.txt").write_text("76000\r\n")
    for number, source in enumerate((tmp_path / "theirs", file)):
        import_weights(
            "megatron", source, tmp_path / f"back{number}", tokenizer_file=shared / "released/vocab.model"
        )
        back = open_model(tmp_path / f"back{number}")
        assert back.config == model.config
        assert_identical(back.weights, model.weights)


def test_what_the_layout_cannot_hold_is_refused(tmp_path):
    after = random_model(tmp_path / "after", dataclasses.replace(SMALL, final_norm="after_query"))
    with pytest.raises(UserError, match="final_norm=after_query"):
        export_megatron(after, epath.Path(tmp_path / "out"), 1)
    with pytest.raises(UserError, match=r"parallel.tensor=3 .* choose one of \[1, 2, 4\]"):
        export_megatron(random_model(tmp_path / "before", SMALL), epath.Path(tmp_path / "out"), 3)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("rank", "message"), [(1, "lacks .*mp_rank_01"), (3, "saved by 4 ranks, but has files for 3")]
)
def test_a_missing_rank_is_named(tmp_path, rank, message):
    export_megatron(random_model(tmp_path / "model", SMALL), epath.Path(tmp_path / "megatron"), 4)
    shutil.rmtree(tmp_path / f"megatron/release/mp_rank_0{rank}")
    with pytest.raises(UserError, match=message):
        import_weights("megatron", tmp_path / "megatron", tmp_path / "back")
    (tmp_path / "megatron/pangu.json").unlink()
    with pytest.raises(UserError, match=r"mp_rank_01|has shape"):
        import_weights("megatron", tmp_path / "megatron", tmp_path / "back", num_heads=4)
