"""Our files through MindSpore's own converters, and theirs through ours, bit for bit."""

import json

import numpy as np
import pytest
from etils import epath

from ascend_bridge import export
from ascend_bridge.ckpt import open_weights
from ascend_bridge.ranks import gather
from ascend_bridge.runner.folder import Progress
from ascend_bridge.runner.layout import Layout
from ascend_bridge.strategy import read_strategy
from input_pipeline.io.errors import UserError
from tests.ascend_bridge import environment
from tests.ascend_bridge.runs import assert_identical, in_memory, plan_of, random_state
from tests.models import small_config

pytestmark = environment.needs_mindspore

PLANS = {
    "data": {"data": 4, "optimizer_shard": True},
    "tensor": {"tensor": 4},
    "pipeline": {"pipeline": 2},
    "data_tensor": {"data": 4, "tensor": 2, "optimizer_shard": True},
    "2x2x2": {"data": 2, "tensor": 2, "pipeline": 2},
    "2x2x2_sharded": {"data": 2, "tensor": 2, "pipeline": 2, "optimizer_shard": True},
    "interleaved": {"data": 2, "pipeline": 2, "interleave": 2, "optimizer_shard": True},
    "partly_sharded": {"data": 3, "tensor": 2, "pipeline": 4, "optimizer_shard": True},
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder, model = (
        tmp_path_factory.mktemp("plans"),
        small_config(model__vocab_size=102, model__ffn_size=48).model,
    )
    for name, parallel in PLANS.items():
        plan = plan_of(model, **parallel)
        state = random_state(plan)
        export.write_plan(folder / name, plan)
        export.write_state(folder / name, plan, in_memory(state), Progress(step=1, loss_scale=1))
        np.savez(folder / name / "whole.npz", **state)
    environment.script("convert.py", folder, cwd=folder)
    return folder


@pytest.mark.parametrize("name", PLANS)
def test_mindspore_gathers_what_we_scatter(converted, name):
    assert_identical(*(dict(np.load(converted / name / file)) for file in ("gathered.npz", "whole.npz")))


@pytest.mark.parametrize("name", PLANS)
def test_we_gather_what_mindspore_scatters(converted, name):
    place = epath.Path(converted / name)
    assert_identical(
        gather(place / "scattered", read_strategy(place / "merged.ckpt")), dict(np.load(place / "whole.npz"))
    )


def test_we_read_each_form_of_file_as_mindspore_does(shared, tmp_path):
    released = shared / "released/pangu_alpha_13B_cktp_strategy.ckpt"
    environment.script("save_checkpoints.py", released, cwd=tmp_path)
    for form in ("plain", "checksum", "sliced"):
        file = open_weights(epath.Path(tmp_path / f"{form}.ckpt"))
        for name, dtype in {"single": "float32", "half": "float16", "brain": "bfloat16"}.items():
            assert file.read(name).dtype.name == dtype and (len(file.entries[name].spans) > 1) == (
                form == "sliced"
            )
            assert np.array_equal(file.read(name), np.arange(3000).reshape(3, 1000) % 128)
    assert open_weights(epath.Path(tmp_path / "plain.ckpt")).read("step") == 7

    damaged = bytearray((tmp_path / "checksum.ckpt").read_bytes())
    damaged[500] ^= 1
    (tmp_path / "checksum.ckpt").write_bytes(damaged)
    with pytest.raises(UserError, match="checksum differs"):
        open_weights(epath.Path(tmp_path / "checksum.ckpt"))

    theirs = json.loads((tmp_path / "layouts.json").read_text())
    assert {name: x.layout for name, x in read_strategy(epath.Path(released)).items()} == {
        name: Layout(tuple(mesh), tuple(axes), step, size)
        for name, (mesh, axes, step, size) in theirs.items()
    }
