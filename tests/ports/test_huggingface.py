import dataclasses
import json
import os

import ml_dtypes
import numpy as np
import pytest
from etils import epath
from safetensors.numpy import load_file

import pangu_jax
from input_pipeline.io.errors import UserError
from input_pipeline.tokenizer.tokenizer import Tokenizer
from pangu_jax.config.files import SHIPPED
from pangu_jax.ports import huggingface
from pangu_jax.ports.importing import import_weights
from pangu_jax.storage.model_folder import open_model
from tests import commands
from tests.ascend_bridge.runs import assert_identical
from tests.models import SMALL
from tests.ports.checkpoints import jax_logits, needs_torch, random_model

pytestmark = needs_torch

ODD_TEXTS = [
    "",
    " 前后 有空格  ",
    "一\n\n二\t三\r\n",
    "a▁b ▂▃",
    "<eot><eod><pad></s>",
    "𠮷🙂，？",
    "1-3 example.com I-V",
]


@pytest.fixture(
    scope="module",
    params=[(kind, norm) for kind in ("released", "trained") for norm in ("before_query", "after_query")],
    ids="-".join,
)
def exported(request, tmp_path_factory):
    kind, final_norm = request.param
    if kind == "released":
        tokenizer = Tokenizer.load(request.getfixturevalue("shared") / "released/vocab.model")
    else:
        tokenizer = request.getfixturevalue("trained_tokenizer")
    folder = tmp_path_factory.mktemp("hf")
    config = dataclasses.replace(
        SMALL, vocab_size=tokenizer.vocab_size, seq_len=64, final_norm=final_norm, dropout=0.2
    )
    model = random_model(folder / "model", config, tokenizer)
    commands.succeeds("export", "--to=hf", f"--model={folder / 'model'}", f"--out={folder / 'hf'}")
    return model, folder


def test_logits_match_jax_and_would_not_with_the_exact_gelu(load, exported):
    import torch

    model, folder = exported
    ids = np.random.default_rng(0).integers(model.config.vocab_size, size=(2, 64))
    expected = jax_logits(model, ids)

    def gap(**options):
        network, report = load("AutoModelForCausalLM", folder / "hf", output_loading_info=True, **options)
        assert not any(report.values())
        return np.abs(network(torch.from_numpy(ids)).logits.detach().numpy() - expected).max()

    assert gap() < 1e-4 < gap(activation_function="gelu")


def test_ids_and_decoded_text_match_ours(load, exported, tmp_path):
    model, folder = exported
    load("AutoTokenizer", folder / "hf").save_pretrained(tmp_path)
    lines = (SHIPPED / "sample.txt").read_text().splitlines()
    texts = ODD_TEXTS + [
        f"{a[:80]} No.{n}\n{b[:40]}" for n, a, b in zip(range(200), lines * 9, lines[1:] * 9, strict=False)
    ]
    assert len(texts) > 200
    for tokenizer in (load("AutoTokenizer", folder / "hf"), load("AutoTokenizer", tmp_path)):
        assert (tokenizer.eos_token_id, tokenizer.pad_token_id, len(tokenizer)) == (
            model.end_id,
            model.pad_id,
            model.config.vocab_size,
        )
        for text in texts:
            ids = model.tokenizer.encode(text)
            assert tokenizer(text, split_special_tokens=True).input_ids == ids, text
            assert tokenizer(text).input_ids == ids or tokenizer.pad_token in text, text
            assert tokenizer.decode(ids) == model.tokenizer.decode(ids)
        # Evaluation harnesses stop at the end token's text, and would stop at once if it were empty.
        assert tokenizer.decode([tokenizer.eos_token_id]) == tokenizer.eos_token != ""


def test_greedy_text_matches_ours_alone_and_padded_with_and_without_the_cache(load, exported):
    _, folder = exported
    prompts = ["今天", "春天来了，山上的花都开了，我们一起去看。"]
    ours = pangu_jax.load(folder / "model").generate(prompts, temperature=0, max_tokens=12)
    network, tokenizer = load("AutoModelForCausalLM", folder / "hf"), load("AutoTokenizer", folder / "hf")
    widths = []
    network.transformer.h[0].register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    for count, use_cache in [(2, False), (1, True), (2, True)]:
        inputs = tokenizer(prompts[:count], return_tensors="pt", padding=True)
        new = network.generate(**inputs, max_new_tokens=12, do_sample=False, use_cache=use_cache)[:, -12:]
        assert new.tolist() == [list(completion.ids) for completion in ours[:count]]
        assert tokenizer.batch_decode(new) == [completion.text for completion in ours[:count]]
        assert (widths[-1] == 1) == use_cache


def test_round_trip_is_exact_also_after_transformers_saves_it(load, exported, tmp_path):
    model, folder = exported
    load("AutoModelForCausalLM", folder / "hf").save_pretrained(tmp_path / "saved")
    load("AutoTokenizer", folder / "hf").save_pretrained(tmp_path / "saved")
    for source in (folder / "hf", tmp_path / "saved"):
        import_weights("hf", source, tmp_path / f"{source.name}.back")
        back = open_model(tmp_path / f"{source.name}.back")
        assert (back.config, back.end_id, back.pad_id, back.tokenizer.hash) == (
            model.config,
            model.end_id,
            model.pad_id,
            model.tokenizer.hash,
        )
        assert_identical(back.weights, model.weights)


def test_a_large_bfloat16_model_goes_in_several_files(load, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface, "FILE_BYTES", 30_000)
    model = random_model(tmp_path / "model", SMALL, dtype=ml_dtypes.bfloat16)
    huggingface.export_hf(model, epath.Path(tmp_path / "hf"))
    assert len(list((tmp_path / "hf").glob("*.safetensors"))) == 3
    network = load("AutoModelForCausalLM", tmp_path / "hf")
    assert np.array_equal(
        network.lm_head.weight.detach().float(), np.asarray(model.weights["word_embedding"]).astype("f4")
    )
    import_weights("hf", tmp_path / "hf", tmp_path / "back")
    assert_identical(open_model(tmp_path / "back").weights, model.weights)


def test_it_can_be_fine_tuned_and_refuses_text_past_its_positions(load, exported):
    import torch

    network, ids = load("AutoModelForCausalLM", exported[1] / "hf"), torch.arange(65)[None]
    output = network(ids[:, :9], labels=ids[:, :9])
    assert output.loss.item() == pytest.approx(
        torch.nn.functional.cross_entropy(output.logits[0, :-1], ids[0, 1:9]).item()
    )
    output.loss.backward()
    assert all(parameter.grad is not None for parameter in network.parameters())
    with pytest.raises(ValueError, match="64 positions"):
        network(ids)


@pytest.fixture
def public_port(tmp_path):
    """A folder as GPTPangu saves it, and a function that writes its tensors there."""
    import torch

    model = random_model(tmp_path / "model", SMALL)
    huggingface.export_hf(model, epath.Path(tmp_path / "hf"))
    state = {name: torch.from_numpy(x) for name, x in load_file(tmp_path / "hf/model.safetensors").items()}
    state |= {
        "lm_head.weight": state["transformer.wte.weight"],
        "transformer.h.0.attn.masked_bias": torch.tensor(-1e4),
    }
    state["transformer.h.0.attn.bias"] = torch.ones(1, 1, 16, 16, dtype=torch.uint8)
    (folder := tmp_path / "port").mkdir()
    (folder / "config.json").write_text(
        json.dumps({"num_heads": 4, "num_layers": 4, "activation_function": "gelu"})
    )
    (folder / "modeling_gptpangu.py").write_text("raise SystemExit('this must not run')")
    return (
        model,
        folder,
        lambda extra, **options: torch.save(state | extra, folder / "pytorch_model.bin", **options),
    )


@pytest.mark.parametrize("is_zip", [True, False])
def test_the_public_port_imports(public_port, tmp_path, is_zip):
    model, folder, save = public_port
    save({}, _use_new_zipfile_serialization=is_zip)
    import_weights("hf", folder, tmp_path / "back")
    assert_identical(open_model(tmp_path / "back").weights, model.weights)


def test_a_bad_checkpoint_is_refused_and_runs_nothing(public_port, tmp_path):
    import torch

    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    _, folder, save = public_port
    for extra, flag, message in [
        ({"hook": MakesFolder()}, None, "would run code"),
        ({"lm_head.weight": torch.zeros(101, 32)}, None, "is not the word embedding"),
        ({"transformer.gate": torch.zeros(2)}, None, "holds transformer.gate"),
        ({}, 2, "--num_heads=2 is wrong"),
    ]:
        save(extra)
        with pytest.raises(UserError, match=message):
            import_weights("hf", folder, tmp_path / "back", num_heads=flag)
    (folder / "pytorch_model.bin").write_bytes((folder / "pytorch_model.bin").read_bytes()[:-50])
    with pytest.raises(UserError, match=r"pytorch_model\.bin is truncated"):
        import_weights("hf", folder, tmp_path / "back")
    assert not (tmp_path / "ran").exists() and not (tmp_path / "back").exists()
