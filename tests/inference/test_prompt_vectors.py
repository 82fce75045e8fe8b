import json

import jax
import numpy as np
import pytest

import pangu_jax
from input_pipeline.io.errors import UserError
from pangu_jax import cli
from tests.inference.models import (
    prompted_logprobs,
    random_ids,
    random_model,
    saved,
    saved_prompt,
    small_tokenizer,
)
from tests.serving.servers import serving
from tests.serving.test_api import send

STORED = random_model(tokenizer=small_tokenizer())


def expected_logprobs(vectors, ids):
    return prompted_logprobs(STORED, vectors, ids[:-1])[np.arange(len(ids) - 1), ids[1:]]


def greedy(vectors, ids, count):
    for _ in range(count):
        ids = [*ids, int(prompted_logprobs(STORED, vectors, ids)[-1].argmax())]
    return ids[-count:]


@pytest.mark.parametrize(
    "options", [{}, {"tensor": 2}, pytest.param({"kernels": "cpu"}, marks=pytest.mark.slow)], ids=str
)
def test_several_prompts_on_one_model_answer_as_the_reference_does(tmp_path, options):
    (short, short_vectors), (long, long_vectors) = (saved_prompt(STORED, tmp_path, n) for n in (2, 5))
    devices = jax.devices()[: options.get("tensor", 1)]
    base = pangu_jax.load(STORED, prompt_vectors={"short": short, "long": long}, devices=devices, **options)
    cases = [
        (base, short_vectors[:0]),
        (base.prompted["short"], short_vectors),
        (base.prompted["long"], long_vectors),
    ]
    ids = random_ids(9)
    for model, vectors in cases * 2:  # the second time, each finds the others' tokens in the cache
        assert model.engines is base.engines
        np.testing.assert_allclose(model.score(ids).logprobs, expected_logprobs(vectors, ids), atol=2e-4)
        assert model.generate(ids, temperature=0, max_tokens=4).ids == greedy(vectors, ids, 4)
        echoed = model.generate(ids, max_tokens=0, score_prompt=True).prompt_tokens
        assert [token.id for token in echoed] == ids[1:]
        np.testing.assert_allclose([x.logprob for x in echoed], expected_logprobs(vectors, ids), atol=2e-4)


def test_the_vectors_shorten_the_context_and_lead_every_window(tmp_path):
    path, vectors = saved_prompt(STORED, tmp_path, 8)
    model, ids = pangu_jax.load(STORED, prompt_vectors=path), random_ids(61)
    last_window = expected_logprobs(vectors, ids[-41:])
    np.testing.assert_allclose(model.score(ids).logprobs[-20:], last_window[-20:], atol=2e-4)
    assert len(model.generate(ids[:40], max_tokens=9).ids) == 1
    with pytest.raises(UserError, match="reads at most 40"):
        model.generate(ids[:41])
    with pytest.raises(UserError, match="outside the model's vocabulary"):
        model.score([1, STORED.config.vocab_size])


def test_a_request_chooses_its_prompt_by_model(tmp_path):
    prompts = {f"pangu-{n}": saved_prompt(STORED, tmp_path, n) for n in (2, 5)}
    ids = random_ids(6)
    with serving(pangu_jax.load(STORED, prompt_vectors={name: x[0] for name, x in prompts.items()})) as url:
        cards = send(url, path="/v1/models")[1]["data"]
        assert {x["id"]: x["max_model_len"] for x in cards} == {"small": 48, "pangu-2": 46, "pangu-5": 43}
        for name, (_, vectors) in prompts.items():
            _, answer = send(
                url, {"model": name, "prompt": ids, "max_tokens": 0, "echo": True, "logprobs": 0}
            )
            assert (answer["model"], answer["usage"]["prompt_tokens"]) == (name, 6)
            found = answer["choices"][0]["logprobs"]["token_logprobs"][1:]
            np.testing.assert_allclose(found, expected_logprobs(vectors, ids), atol=2e-4)
        assert send(url, {"model": "pangu-3", "prompt": ids})[0] == 404


def test_the_file_finds_its_base_and_fits_a_compressed_copy_but_no_other_model(tmp_path, capsys):
    base = saved(STORED, tmp_path / "base")
    path, vectors = saved_prompt(STORED, tmp_path, 3, location=base)
    (tmp_path / "ids.jsonl").write_text(json.dumps({"ids": (ids := random_ids(7))}))
    cli.main(["score", f"--model={path}", f"--input={tmp_path / 'ids.jsonl'}"])
    np.testing.assert_allclose(
        json.loads(capsys.readouterr().out)["logprobs"], expected_logprobs(vectors, ids), atol=2e-4
    )
    pangu_jax.load(random_model("int8", tokenizer=small_tokenizer()), prompt_vectors=path)

    other = random_model(tokenizer=small_tokenizer())
    other.weights["final_norm.bias"][0] += 1e-6
    base = base.rename(tmp_path / "moved")
    (tmp_path / "cut.safetensors").write_bytes(path.read_bytes()[:-9])
    for flags, message in (
        ([f"--model={path}"], "If that has moved, pass --model=ITS_PATH"),
        (
            [f"--model={saved(other, tmp_path / 'other')}", f"--prompt_vectors={path}"],
            "tuned on other weights",
        ),
        ([f"--model={base}", f"--prompt_vectors={base}"], "not a prompt's file or run"),
        (
            [f"--model={base}", f"--prompt_vectors={base}/weights-00000.safetensors"],
            "holds no prompt vectors",
        ),
        ([f"--model={base}", f"--prompt_vectors={tmp_path}/cut.safetensors"], "truncated"),
        ([f"--model={base}", f"--prompt_vectors={tmp_path}/none"], "no such file"),
    ):
        with pytest.raises(SystemExit, match=message):
            cli.main(["generate", *flags, "--prompt=今天"])
    with pytest.raises(SystemExit, match="two models would be named moved"):
        cli.main(["serve", f"--model={base}", f"--prompt_vectors=moved={path}"])
