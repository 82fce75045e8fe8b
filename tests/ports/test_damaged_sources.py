"""Whatever is wrong with one file, an import works or ends in an error that the command line prints."""

import json
import random
import shutil

import pytest
from etils import epath

from ascend_bridge import export
from ascend_bridge.returned import read_returned
from ascend_bridge.runner.folder import Progress
from ascend_bridge.runner.plan import RunPlan
from ascend_bridge.strategy import read_strategy
from input_pipeline.io.errors import UserError
from pangu_jax.ports import huggingface
from pangu_jax.ports.importing import import_weights
from pangu_jax.ports.megatron import export_megatron
from tests.ascend_bridge.runs import in_memory, plan_of, random_state
from tests.models import small_config
from tests.ports.checkpoints import needs_torch, random_model

MODEL = small_config(model__num_layers=1).model
JUNK = (None, "七", -1, 0, 2.5, [[]], {"a": 1})


def with_junk(value):
    """Copies of a JSON value with one part replaced. Of a long object, only the first entries are."""
    yield from JUNK
    for key in list(value)[:20] if isinstance(value, dict) else ():
        yield from (value | {key: changed} for changed in with_junk(value[key]))


def damaged(file):
    content, draw = file.read_bytes(), random.Random(0)
    yield from (b"", content[: len(content) // 2], b"\xff\xfe\x00" + content, b"a\0b")
    if file.suffix == ".json":
        yield from (json.dumps(value).encode() for value in with_junk(json.loads(content)))
    for _ in range(12):
        at = draw.randrange(min(len(content), 400))
        yield content[:at] + bytes([draw.choice(b'09-["\x80\xff')]) + content[at + 1 :]


def refusals(files, read):
    count = 0
    for file in files:
        whole = file.read_bytes()
        for content in damaged(file):
            file.write_bytes(content)
            try:
                read()
            except (UserError, OSError):
                count += 1
        file.write_bytes(whole)
    read()
    return count


def importer(framework, source, out):
    def read():
        assert not out.exists()  # a refusal left nothing
        import_weights(framework, source, out)
        shutil.rmtree(out)

    return read


def test_a_hugging_face_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface, "FILE_BYTES", 30_000)
    huggingface.export_hf(random_model(tmp_path / "model", MODEL), epath.Path(source := tmp_path / "hf"))
    files = source / "config.json", *source.glob("*.index.json"), *source.glob("model-00001-*")
    assert len(files) == 3 and refusals(files, importer("hf", source, tmp_path / "out")) > 100


@needs_torch[0]
@needs_torch[1]
def test_a_megatron_folder(tmp_path):
    export_megatron(random_model(tmp_path / "model", MODEL), epath.Path(source := tmp_path / "megatron"), 2)
    files = [*source.glob("*.*"), *source.glob("*/mp_rank_01/*")]
    assert len(files) == 3 and refusals(files, importer("megatron", source, tmp_path / "out")) > 50


@pytest.fixture
def returned(tmp_path):
    plan = plan_of(MODEL, tensor=2)
    export.write_plan(tmp_path, plan)
    export.write_state(tmp_path, plan, in_memory(random_state(plan)), Progress(step=1, loss_scale=1.0))
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 2.0}\n')
    return tmp_path


def test_an_ascend_export(returned):
    def read():
        found = read_returned(epath.Path(returned), None)
        assert found.progress.updates >= 0 and found.progress.loss_scale * found.progress.calm_steps == 0

    files = [*returned.glob("*.json*"), *returned.glob("*/step_1/*.json"), *returned.glob("*/*/rank_1/*")]
    assert len(files) == 4 and refusals(files, read) > 200


def test_an_edited_run_plan_keeps_its_values_or_names_the_fault(returned):
    file = returned / "run_plan.json"
    text = file.read_text()
    file.write_text(text.replace('"skip_steps": []', '"skip_steps": [7, 9]'), "utf-8-sig", newline="\r\n")
    assert RunPlan.read(file).recipe.skip_steps == (7, 9)
    for right, wrong, message in (
        ('"skip_steps": []', '"skip_steps": 7', "skip_steps cannot be 7"),
        ('"skip_steps"', '"skip"', "no field skip"),
        ('"none"', '"Full"', "recompute must be one of"),
        ('"dropout": 0.0', '"dropout": NaN', "dropout cannot be nan"),
    ):
        file.write_text(text.replace(right, wrong))
        with pytest.raises(UserError, match=message):
            read_returned(epath.Path(returned), None)


def test_a_strategy_in_json_may_have_any_letter_case_and_needs_whole_numbers(tmp_path):
    layout = {"dev_matrix": [2], "tensor_map": [0], "opt_weight_shard_step": 0, "opt_weight_shard_size": 0}
    file = epath.Path(tmp_path / "STRATEGY.JSON")
    file.write_text(json.dumps({"parallel_layout_item": {"w": layout}}))
    assert read_strategy(file)["w"].layout.cuts == (2,)
    file.write_text(file.read_text().replace("[2]", "[2.0]"))
    with pytest.raises(UserError, match="integer"):
        read_strategy(file)
