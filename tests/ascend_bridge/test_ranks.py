import json
import math
import shutil
from collections import Counter

import numpy as np
import pytest
from etils import epath
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from ascend_bridge import export
from ascend_bridge.ckpt import open_weights
from ascend_bridge.returned import read_returned
from ascend_bridge.runner.folder import Checkpoints, Progress, metrics_up_to
from ascend_bridge.runner.initial import initial_shard
from ascend_bridge.runner.layout import Layout
from ascend_bridge.runner.plan import RunPlan
from ascend_bridge.strategy import read_strategy
from input_pipeline.io.errors import UserError
from input_pipeline.io.tensors import transpose
from pangu_jax.model.weights import stored_shapes
from tests.ascend_bridge.runs import assert_identical, in_memory, plan_of, random_state
from tests.models import SMALL

PLAN = plan_of(data=2, tensor=2, pipeline=2, optimizer_shard=True)
NAME = "layers.2.ffn_up.kernel"


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    data=st.sampled_from([1, 2, 3, 4, 8]),
    tensor=st.sampled_from([1, 2, 4]),
    pipeline=st.sampled_from([1, 2, 4]),
    optimizer_shard=st.booleans(),
)
def test_the_pieces_of_every_tensor_cover_it_evenly_on_one_stage(**parallel):
    plan = plan_of(**parallel)
    shapes, owners = plan.model.parameters(), Counter()
    for stage in range(plan.parallel.pipeline):
        for name, layout in plan.layouts(stage).items():
            owners[name] += 1
            covered = np.zeros(shapes[name], int)
            for rank in range(layout.ranks):
                covered[layout.region(shapes[name], rank)] += 1
            assert (covered == layout.copies).all()
    assert owners == dict.fromkeys(shapes, 1)


def test_the_listed_parameters_are_the_networks():
    assert PLAN.model.parameters() == stored_shapes(SMALL)


def test_the_optimizer_shard_cuts_within_the_tensor_split():
    rows, _ = Layout((64, 8), (0, -1), 8, -1).region((2560, 2560), rank=9)
    assert (rows.start, rows.stop) == (325, 330)
    in_groups_of_two = Layout((4, 2), (-1, 0), 2, 2)
    assert [in_groups_of_two.block(rank) for rank in range(8)] == [(0, 0), (0, 1), (1, 0), (1, 1)] * 2


@pytest.mark.parametrize("shape", [(1, 1), (63, 5), (130, 129)])
def test_transpose(shape):
    matrix = np.arange(math.prod(shape)).reshape(shape)
    assert np.array_equal(transpose(matrix), matrix.T) and transpose(matrix).flags.c_contiguous


def test_first_weights_have_the_papers_scale_and_do_not_depend_on_the_plan():
    shape = PLAN.model.parameters()[NAME]
    whole = initial_shard(PLAN, NAME, shape, Layout((1,), (-1, -1)).region(shape, 0))
    for rank in range(4):
        region = PLAN.layout_of(NAME, shape).region(shape, rank)
        assert np.array_equal(initial_shard(PLAN, NAME, shape, region), whole[region])
    down = initial_shard(PLAN, "layers.2.ffn_down.kernel", shape, (slice(0, 32), slice(0, 64)))
    assert (whole.std(), down.std()) == pytest.approx((0.02, 0.02 / math.sqrt(8)), rel=0.05)
    assert abs(np.corrcoef(whole.ravel(), down.ravel())[0, 1]) < 0.1
    assert (initial_shard(PLAN, "final_norm.scale", (32,), (slice(8, 16),)) == np.ones(8)).all()


def test_pruning_keeps_the_newest_and_the_best(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step, loss in {5: 3.0, 10: 2.0, 15: 2.5, 20: None, 100: 2.2}.items():
        checkpoints.path_of(step).mkdir(parents=True)
        checkpoints.commit(Progress(step=step, loss_scale=1, validation_loss=loss))
    checkpoints.prune(keep=2)
    assert checkpoints.steps() == [10, 20, 100]


def test_pruning_removes_what_a_kill_left_and_passes_over_what_is_damaged(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step in range(1, 8):
        checkpoints.path_of(step).mkdir(parents=True)
    for step in (1, 2, 3, 5, 6):
        checkpoints.commit(Progress(step=step, loss_scale=1))
    (checkpoints.path_of(2) / "progress.json").write_text("")
    checkpoints.set_aside(3)
    checkpoints.prune(keep=1)
    left = {path.name for path in (tmp_path / "checkpoints").iterdir()}
    assert left == {"step_2", "step_3.damaged", "step_6", "step_7"}  # step 7 may be a save in progress
    checkpoints.path_of(3).mkdir()
    assert checkpoints.set_aside(3).name == "step_3.damaged-2"


def test_metrics_lose_later_steps_and_a_torn_line():
    lines = [f'{{"step": {step}, "loss": 1.0}}\n' for step in (1, 2, 3)]
    assert metrics_up_to("".join(lines), 2) == metrics_up_to("".join(lines)[:-4], 3) == "".join(lines[:2])


@pytest.fixture
def written(tmp_path):
    export.write_plan(tmp_path, PLAN)
    export.write_state(tmp_path, PLAN, in_memory(random_state(PLAN)), Progress(step=3, loss_scale=1))
    (tmp_path / "metrics.jsonl").touch()
    return epath.Path(tmp_path)


def test_round_trip_is_exact(written):
    assert_identical(read_returned(written, None).tensors, random_state(PLAN))
    assert read_strategy(written / "strategy") == export.strategy_of(PLAN)


def edited(change):
    def edit(file):
        tensors = load_file(file)
        change(tensors)
        save_file(tensors, file)

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: shutil.rmtree(file.parent), "no file for rank 5"),
        (lambda file: shutil.copytree(file.parent, file.parents[1] / "rank_8"), "8 ranks, so .*rank_8"),
        (lambda file: shutil.copy(file, file.with_name("old.safetensors")), "rank 5 has several"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "rank_5/state.safetensors is truncated"),
        (lambda file: file.write_bytes(b""), "rank_5/state.safetensors is truncated"),
        (edited(lambda tensors: tensors.pop(NAME)), f"rank_5/state.safetensors lacks {NAME}"),
        (edited(lambda tensors: tensors.update(stray=np.ones(2))), "no layout for stray"),
        (
            edited(lambda tensors: tensors.update({NAME: tensors[NAME][1:]})),
            rf"{NAME} is float32\[15, 32\] .*rank_5",
        ),
    ],
)
def test_a_damaged_rank_is_named(written, damage, message):
    damage(Checkpoints(written).rank_file(3, 5))
    with pytest.raises(UserError, match=message):
        read_returned(written, None)


def test_a_muon_plan_of_format_1_opens(tmp_path):
    stored = json.loads(PLAN.to_json()) | {"format_version": 1}
    muon = {"rounds": 5, "polynomial": [3.4, -4.8, 2.0], "norm_epsilon": 1e-7, "rms": 0.2}
    del stored["recipe"]["norm_epsilon"]
    stored["recipe"]["muon"] = muon | {"embedding_pace": 3.0}
    (tmp_path / "run_plan.json").write_text(json.dumps(stored))
    assert RunPlan.read(tmp_path / "run_plan.json").recipe.muon.embedding_rate_scale == 3


def test_a_newer_format_is_refused(written):
    plan = written / "run_plan.json"
    plan.write_text(plan.read_text().replace('"format_version": 2', '"format_version": 3'))
    with pytest.raises(UserError, match="format version 3; upgrade"):
        read_returned(written, None)


def test_no_cut_or_changed_header_byte_of_a_file_gives_a_traceback(shared, written):
    sources = {
        "cut.ckpt": (open_weights, shared / "golden/norm_before_query/model.ckpt"),
        "cut.safetensors": (open_weights, Checkpoints(written).rank_file(3, 0)),
        "strategy.ckpt": (read_strategy, shared / "released/pangu_alpha_2.6B_ckpt_strategy.ckpt"),
    }
    random = np.random.default_rng(0)
    for name, (read, source) in sources.items():
        whole, refused = source.read_bytes(), 0
        for place in random.integers(0, 120, 20):
            changed = whole[:place] + bytes([random.integers(256)]) + whole[place + 1 :]
            for content in (changed, whole[:place], whole[: -1 - place]):
                (written / name).write_bytes(content)
                try:
                    read(written / name)
                except UserError as error:
                    refused += name in str(error)
        assert refused >= 38
