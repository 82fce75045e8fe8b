"""A tuning keeps its base, whatever happens to the base's run."""

import os
import shutil

import numpy as np
import pytest

from pangu_jax.storage.model_folder import open_model, write_model
from pangu_jax.storage.prompt_file import open_prompted
from tests.commands import here
from tests.evaluation.made_up import ALPHABET, write
from tests.runs import flags, saved_steps


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    text = write(folder / "text.jsonl", [{"text": ALPHABET[n:] + ALPHABET[:n]} for n in range(20)])
    write(folder / "pairs.jsonl", [{"prompt": x, "completion": x} for x in ALPHABET[:8]])
    fields = {
        "data__sources": text,
        "model__vocab_size": 330,
        "train__keep_checkpoints": 1,
        "train__steps": 2,
    }
    here(*flags(folder / "base", **fields))
    return folder


@pytest.fixture
def base(files, tmp_path):
    return shutil.copytree(files / "base", tmp_path / "base")


@pytest.fixture
def tune(files, tmp_path):
    def tune(model, method, *more):
        fields = ["--config.train.steps=3", "--config.train.dtype=float32"]
        fields += ["--config.tune.prompt_length=2"] if method == "prompt" else []
        given = f"--model={model}", f"--input={files / 'pairs.json'}", f"--method={method}"
        report = here("tune", *given, f"--workdir={tmp_path / 'tuned'}", *fields, *more)
        assert f"Tuned from {model}" in report
        return tmp_path / "tuned"

    return tune


def weights_under(prompt):
    return {name: np.asarray(x) for name, x in open_prompted(prompt)[0].weights.items()}


@pytest.mark.parametrize("method", ["prompt", pytest.param("full", marks=pytest.mark.slow)])
def test_a_base_that_trains_on_is_named_and_one_that_is_deleted_is_not_missed(base, tune, method, capsys):
    before = weights_under(base)
    tuned = tune(base, method, "--stop_at=1")
    here("train", f"--workdir={base}", "--config.train.steps=6")
    assert saved_steps(base) == [6]
    capsys.readouterr()
    tune(base, method, "--stop_at=2")
    warning = capsys.readouterr().err
    assert "the base has changed" in warning and f"{base}@2" in warning and f"{base}@6" in warning
    shutil.rmtree(base)
    tune(base, method)
    assert saved_steps(tuned)[-1] == 3
    if method == "prompt":
        taken_out = shutil.copy(tuned / "prompt.safetensors", base.parent)
        np.testing.assert_equal(weights_under(taken_out), before)
        moved = tuned.rename(base.with_name("moved"))
        for prompt in (moved, moved / "prompt.safetensors"):
            np.testing.assert_equal(weights_under(prompt), before)


def test_a_model_folder_is_copied_where_it_cannot_be_linked(base, tune, monkeypatch):
    def refuse(*_):
        raise OSError(18, "Invalid cross-device link")

    model, folder = open_model(base), base.with_name("model")
    ids = {"end_id": model.end_id, "pad_id": model.pad_id}
    write_model(folder, model.config, model.weights.items(), tokenizer=model.tokenizer, **ids)
    monkeypatch.setattr(os, "link", refuse)
    tuned = tune(folder, "prompt")
    shutil.rmtree(folder)
    np.testing.assert_equal(weights_under(tuned), weights_under(base))
