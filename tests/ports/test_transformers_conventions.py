"""What scripts written for Transformers' own models count on."""

import dataclasses

import numpy as np
import pytest
from etils import epath

import pangu_jax
from input_pipeline.io.errors import UserError
from input_pipeline.tokenizer.tokenizer import Tokenizer
from pangu_jax.ports.huggingface import export_hf
from pangu_jax.ports.importing import import_weights
from pangu_jax.storage.model_folder import open_model, write_model
from tests.ascend_bridge.runs import assert_identical
from tests.models import SMALL
from tests.ports.checkpoints import jax_logits, needs_torch, random_model

torch = pytest.importorskip("torch")
pytestmark = needs_torch

IDS = np.random.default_rng(0).integers(20, 1000, size=(2, 12))


def exported(folder, tokenizer):
    config = dataclasses.replace(SMALL, vocab_size=tokenizer.vocab_size, seq_len=32, dropout=0.0)
    model = random_model(folder / "model", config, tokenizer)
    export_hf(model, epath.Path(folder / "hf"))
    return model, folder / "hf"


@pytest.fixture(scope="module")
def export(tmp_path_factory, trained_tokenizer):
    return exported(tmp_path_factory.mktemp("hf"), trained_tokenizer)


@pytest.fixture(params=["trained", "released"])
def tokenizers(request, load, export, tmp_path):
    """Ours, and the exported one."""
    if request.param == "released":
        export = exported(
            tmp_path, Tokenizer.load(request.getfixturevalue("shared") / "released/vocab.model")
        )
    return export[0].tokenizer, load("AutoTokenizer", export[1])


def test_the_end_token_in_a_text_is_one_token_unless_the_text_is_said_to_be_plain(tokenizers):
    ours, theirs = tokenizers
    text = f"好{theirs.eos_token}春天"
    ids = theirs(text).input_ids
    assert ids == [*ours.encode("好"), ours.end_id, *ours.encode("春天")]
    assert (theirs.decode(ids), theirs.decode(ids, skip_special_tokens=True)) == (text, "好春天")
    assert theirs(text, split_special_tokens=True).input_ids == ours.encode(text)


def test_added_tokens_are_encoded_decoded_and_saved(tokenizers, load, tmp_path):
    ours, theirs = tokenizers
    assert theirs.add_special_tokens({"additional_special_tokens": ["<|user|>"], "pad_token": "[PAD]"}) == 2
    assert theirs.add_tokens(["New York"]) == 1
    theirs.save_pretrained(tmp_path / "saved")
    for tokenizer in (theirs, load("AutoTokenizer", tmp_path / "saved")):
        user, pad, city = tokenizer.convert_tokens_to_ids(["<|user|>", "[PAD]", "New York"])
        assert {user, pad, city} == set(
            range(ours.vocab_size, len(tokenizer))
        ) and pad == tokenizer.pad_token_id
        ids = tokenizer("<|user|>好New York").input_ids
        assert ids == [user, *ours.encode("好"), city]
        assert tokenizer.decode(ids) == "<|user|>好New York"
        assert tokenizer.decode([pad, *ids], skip_special_tokens=True) == "好New York"


def test_add_eos_token_is_obeyed(load, export, tmp_path):
    model, folder = export
    plain, set_later = model.tokenizer.encode("好"), load("AutoTokenizer", folder)
    set_later.add_eos_token = True
    set_later.save_pretrained(tmp_path)
    for tokenizer in (
        load("AutoTokenizer", folder, add_eos_token=True),
        set_later,
        load("AutoTokenizer", tmp_path),
    ):
        assert tokenizer("好").input_ids == [*plain, model.end_id]
        assert tokenizer("好", add_special_tokens=False).input_ids == plain


def test_hidden_states_attentions_and_tuples(load, export):
    model, folder = export
    network, ids = load("AutoModelForCausalLM", folder, attn_implementation="eager"), torch.from_numpy(IDS)
    out = network(ids, output_hidden_states=True, output_attentions=True)
    words, positions = (np.asarray(model.weights[f"{name}_embedding"]) for name in ("word", "position"))
    assert len(out.hidden_states) == 1 + len(out.attentions) == 1 + model.config.num_layers
    np.testing.assert_allclose(out.hidden_states[0].detach(), words[IDS] + positions[:12], atol=1e-6)
    np.testing.assert_allclose(
        out.hidden_states[-1].detach().numpy() @ words.T, jax_logits(model, IDS), atol=1e-4
    )
    for weights in out.attentions:
        assert weights.shape == (2, model.config.num_heads, 12, 12)
        torch.testing.assert_close(weights.tril().sum(-1), torch.ones(weights.shape[:-1]))
    loss, logits = network(ids, labels=ids, use_cache=False, return_dict=False)
    assert loss.ndim == 0 and torch.equal(logits, out.logits)
    torch.testing.assert_close(network(ids, logits_to_keep=torch.tensor([1, 5])).logits, logits[:, [1, 5]])


def test_auto_model_is_the_backbone_and_imports_again(load, export, tmp_path):
    model, folder = export
    backbone, report = load("AutoModel", folder, output_loading_info=True)
    assert not any(report.values())
    hidden = backbone(torch.from_numpy(IDS)).last_hidden_state
    logits = hidden @ backbone.get_input_embeddings().weight.T
    np.testing.assert_allclose(logits.detach(), jax_logits(model, IDS), atol=1e-4)
    backbone.save_pretrained(tmp_path / "saved")
    import_weights("hf", tmp_path / "saved", tmp_path / "back")
    assert_identical(open_model(tmp_path / "back").weights, model.weights)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_classifier_reads_the_last_token_that_is_not_padding(load, export, side):
    _, folder = export
    classifier = load("AutoModelForSequenceClassification", folder, num_labels=3)
    tokenizer, texts = load("AutoTokenizer", folder, padding_side=side), ["好", "春天来了，山上的花都开了。"]
    alone = load("AutoModel", folder)(**tokenizer(texts[0], return_tensors="pt")).last_hidden_state[0, -1]
    out = classifier(**tokenizer(texts, padding=True, return_tensors="pt"), labels=torch.tensor([0, 2]))
    torch.testing.assert_close(out.logits[0], classifier.score(alone))
    assert out.loss > 0


def test_a_registered_attention_function_serves_every_layer(load, export):
    """As vLLM plugs in its own: no mask, its own keyword arguments, and heads already merged."""
    from transformers import AttentionInterface

    def attend(module, q, k, v, mask, scaling, seen, **_):
        seen.append((module.layer_idx, mask))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling)
        return out.transpose(1, 2).flatten(2), None

    AttentionInterface.register("plugged_in", attend)
    (model, folder), seen = export, []
    network = load("AutoModelForCausalLM", folder, attn_implementation="plugged_in")
    logits = network(torch.from_numpy(IDS), seen=seen).logits
    assert network.is_backend_compatible() and seen == [(n, None) for n in range(model.config.num_layers)]
    np.testing.assert_allclose(logits.detach(), jax_logits(model, IDS), atol=1e-4)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_packed_rows_padding_and_a_4d_mask_give_what_each_sequence_gives_alone(load, export, attention):
    model, folder = export
    network = load("AutoModelForCausalLM", folder, attn_implementation=attention).train()
    row, positions = torch.from_numpy(IDS.reshape(1, 24)), torch.arange(24)[None] % 12
    blocks = torch.block_diag(*[torch.ones(12, 12).tril()] * 2).bool()[None, None]
    for inputs in (
        {"position_ids": positions},
        {"position_ids": positions, "attention_mask": blocks},
        {"attention_mask": torch.arange(24)[None] // 12},
    ):
        logits = network(row, **inputs).logits[0, 12:]
        np.testing.assert_allclose(logits.detach(), jax_logits(model, IDS)[1], atol=1e-4)


def test_a_static_cache_and_beams_give_what_no_cache_gives(load, export):
    network, tokenizer = load("AutoModelForCausalLM", export[1]), load("AutoTokenizer", export[1])
    inputs = tokenizer(["今天", "春天来了，山上的花"], return_tensors="pt", padding=True)
    for options in ({"cache_implementation": "static"}, {"num_beams": 3}):
        plain = network.generate(
            **inputs, max_new_tokens=6, num_beams=options.get("num_beams", 1), use_cache=False
        )
        assert torch.equal(network.generate(**inputs, max_new_tokens=6, **options), plain)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing_recomputes_and_leaves_the_gradients(load, export, use_reentrant):
    network, ids = load("AutoModelForCausalLM", export[1]).train(), torch.from_numpy(IDS)
    calls = []
    network.transformer.h[0].ln_1.register_forward_hook(lambda *_: calls.append(1))

    def gradients():
        network.zero_grad()
        network(ids, labels=ids).loss.backward()
        return {name: x.grad for name, x in network.named_parameters()}

    plain = gradients()
    network.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    torch.testing.assert_close(gradients(), plain)
    assert len(calls) == 1 + 2


def test_resized_embeddings_stay_tied_and_keep_the_old_logits(load, export):
    model, folder = export
    network, size = load("AutoModelForCausalLM", folder), model.config.vocab_size
    network.resize_token_embeddings(size + 3)
    assert network.lm_head.weight is network.get_input_embeddings().weight
    logits = network(torch.from_numpy(IDS)).logits.detach()
    assert logits.shape[-1] == size + 3
    np.testing.assert_allclose(logits[..., :size], jax_logits(model, IDS), atol=1e-4)


def test_lora_with_the_trainer_teaches_the_model_where_to_stop(load, export, tmp_path):
    peft = pytest.importorskip("peft", reason="needs the test-torch extra")
    import transformers

    # As in a trained model, the word vectors are far enough apart for LoRA to single one out.
    model, rng = export[0], np.random.default_rng(0)
    weights = {name: np.asarray(x) for name, x in model.weights.items()}
    weights["word_embedding"] = rng.normal(0, 0.5, weights["word_embedding"].shape).astype("f4")
    ids = {"end_id": model.end_id, "pad_id": model.pad_id}
    write_model(tmp_path / "base", model.config, weights.items(), tokenizer=model.tokenizer, **ids)
    export_hf(open_model(tmp_path / "base"), epath.Path(tmp_path / "hf"))

    taught = {"春天：": "花开了", "冬天：": "山上都是雪，没有人"}
    tokenizer, network = load("AutoTokenizer", tmp_path / "hf"), load("AutoModelForCausalLM", tmp_path / "hf")

    def answers(network):
        inputs = tokenizer(list(taught), return_tensors="pt", padding=True)
        new = network.eval().generate(**inputs, max_new_tokens=20)[:, inputs.input_ids.shape[1] :]
        return [text.replace(tokenizer.pad_token, "") for text in tokenizer.batch_decode(new)]

    assert not any(tokenizer.eos_token in text for text in answers(network))
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
    network = peft.get_peft_model(network, lora)
    arguments = transformers.TrainingArguments(
        str(tmp_path / "out"),
        max_steps=80,
        learning_rate=1e-2,
        gradient_checkpointing=True,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    transformers.Trainer(
        network,
        arguments,
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        [tokenizer(prompt + answer + tokenizer.eos_token) for prompt, answer in taught.items()],
        processing_class=tokenizer,
    ).train()
    assert network.is_gradient_checkpointing
    assert answers(network) == [answer + tokenizer.eos_token for answer in taught.values()]

    with pytest.raises(UserError, match="merge_and_unload"):
        import_weights("hf", tmp_path / "out/checkpoint-80", tmp_path / "back")
    network.merge_and_unload().save_pretrained(tmp_path / "merged")
    tokenizer.save_pretrained(tmp_path / "merged")
    import_weights("hf", tmp_path / "merged", tmp_path / "back")
    completions = pangu_jax.load(tmp_path / "back").generate(list(taught), temperature=0, max_tokens=20)
    assert [each.text for each in completions] == list(taught.values())
