import json
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

from input_pipeline.io.errors import UserError
from pangu_jax.storage import model_folder
from pangu_jax.storage.checkpoint_writer import CheckpointWriter
from pangu_jax.storage.model_folder import open_model, write_model
from pangu_jax.storage.run_folder import RunFolder
from pangu_jax.training.saved_state import from_checkpoint, to_tensors
from partitioning.plan import Plan
from tests import reference
from tests.models import SMALL, trainer_for
from tests.runs import stored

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
    with pytest.raises(UserError, match=r"lacks the tensor final_norm\.bias"):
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
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(UserError, match="format version 2"):
        open_model(folder)


@pytest.mark.parametrize("damage", ["flip", "cut", "lose"])
def test_a_damaged_checkpoint_block_is_never_read_as_numbers(unbroken, tmp_path, damage):
    run = shutil.copytree(unbroken, tmp_path / "run")
    block = run / "checkpoints/15/weights.word_embedding/c.0.0"
    content = block.read_bytes()
    block.unlink()
    if damage != "lose":
        block.write_bytes(content[:100] if damage == "cut" else bytes([content[0] ^ 1]) + content[1:])
    with pytest.raises(UserError, match=r"weights\.word_embedding is damaged"):
        np.asarray(open_model(run).weights["word_embedding"])


def test_orbax_reads_a_checkpoint_by_itself(unbroken):
    np.testing.assert_equal(ocp.PyTreeCheckpointer().restore(unbroken / "checkpoints/15"), stored(unbroken))


@pytest.mark.parametrize(
    "plan", [Plan(data=2, tensor=2, pipeline=2, optimizer_shard=True), Plan(data=2, tensor=2)]
)
def test_a_checkpoint_does_not_depend_on_the_plan(unbroken, tmp_path, plan):
    source, copy = RunFolder(unbroken), RunFolder(tmp_path)
    trainer = trainer_for(source.read().config, plan)
    with CheckpointWriter(copy.checkpoints, keep=1) as writer:
        writer.save(15, to_tensors(trainer, from_checkpoint(trainer, source.checkpoints.open())))
    np.testing.assert_equal(stored(tmp_path), stored(unbroken))


def test_the_newest_and_the_best_are_kept(tmp_path):
    checkpoints = RunFolder(tmp_path).checkpoints
    with CheckpointWriter(checkpoints, keep=2) as writer:
        for step, loss in enumerate([3.0, 1.0, None, 2.0, 2.5, None], 1):
            writer.save(step, {"weights.x": np.zeros(2, np.float32)}, loss)
    assert checkpoints.steps() == [2, 5, 6]
