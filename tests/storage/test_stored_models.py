import json

import numpy as np
import pytest
import safetensors.numpy

from input_pipeline.io.errors import UserError
from pangu_jax.storage import model_folder
from pangu_jax.storage.model_folder import open_model, write_model
from tests import reference
from tests.models import SMALL

WEIGHTS = reference.random_weights(SMALL)


def write(out, weights=WEIGHTS):
    write_model(out, SMALL, weights.items(), tokenizer=None, end_id=9, pad_id=6)
    return out


def test_a_model_folder_is_plain_safetensors_and_reads_back_in_slices(tmp_path, monkeypatch):
    monkeypatch.setattr(model_folder, "FILE_BYTES", 50_000)
    files = sorted(write(tmp_path / "model").glob("*.safetensors"))
    assert len(files) > 1
    np.testing.assert_equal(
        {k: x for file in files for k, x in safetensors.numpy.load_file(file).items()}, WEIGHTS
    )
    model = open_model(tmp_path / "model")
    assert (model.config, model.end_id) == (SMALL, 9)
    np.testing.assert_equal({name: np.asarray(x) for name, x in model.weights.items()}, WEIGHTS)
    np.testing.assert_equal(model.weights["word_embedding"][3:9, 8:16], WEIGHTS["word_embedding"][3:9, 8:16])


def test_a_failed_write_leaves_nothing_and_replaces_nothing(tmp_path):
    with pytest.raises(UserError, match=r"lacks final_norm\.bias"):
        write(tmp_path / "model", {name: x for name, x in WEIGHTS.items() if name != "final_norm.bias"})
    assert not list(tmp_path.iterdir())
    with pytest.raises(UserError, match="already exists"):
        write(write(tmp_path / "model"))


def test_damage_and_a_newer_format_are_named(tmp_path):
    folder = write(tmp_path / "model")
    file = folder / "weights-00000.safetensors"
    for length in (100_000, 20, 0):
        file.write_bytes(file.read_bytes()[:length])
        with pytest.raises(UserError, match=f"{file} is truncated"):
            open_model(folder)
    manifest = folder / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        open_model(folder)
