"""The runner compiled for Ascend on stand-in libraries: MindSpore's layouts, and the graphs' mathematics."""

import json
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from etils import epath

from ascend_bridge.runner.plan import RunPlan
from ascend_bridge.strategy import read_strategy
from pangu_jax import load_config
from tests.ascend_bridge import environment, stand_ins
from tests.ascend_bridge.graph_simulator import Cluster
from tests.ascend_bridge.runs import exported
from tests.models import small_config

pytestmark = environment.needs_mindspore

ALONE = {"data": 1, "tensor": 1, "pipeline": 1, "microbatches": 1, "interleave": 1, "optimizer_shard": False}
MUON = {"optimizer__name": "muon"}
# Each is its `parallel` fields, and its other settings.
PLANS = {
    "2x2x2": (
        {
            "data": 2,
            "tensor": 2,
            "pipeline": 2,
            "microbatches": 2,
            "optimizer_shard": True,
            "recompute": "selective",
        },
        MUON | {"model__vocab_size": 100, "model__dropout": 0.1, "model__attention_dropout": 0.1},
    ),
    "interleaved": (
        {"pipeline": 2, "interleave": 2, "microbatches": 3, "recompute": "none"},
        {"model__final_norm": "after_query"},
    ),
    "accumulated with a table that cannot be sharded": (
        {"data": 2, "microbatches": 2, "optimizer_shard": True, "recompute": "full"},
        MUON | {"model__vocab_size": 101},
    ),
    "910B with a whole vocabulary": (
        {"tensor": 2, "recompute": "selective"},
        MUON | {"model__num_heads": 2, "train__dtype": "bfloat16"},
    ),
}


@pytest.fixture(scope="module")
def compile_rank(tmp_path_factory):
    def compile_rank(export, place, size, rank):
        variables = stand_ins.variables(tmp_path_factory, RunPlan.read(place / "run_plan.json").hardware)
        environment.script(
            "compile_rank.py", export, place, place, cwd=export, RANK_SIZE=size, RANK_ID=rank, **variables
        )

    return compile_rank


@pytest.fixture(scope="module")
def compiled(compile_rank, tmp_path_factory):
    """The self-check of each plan with all of its ranks compiled, made when first asked for."""
    made = {}

    def compiled(name):
        if name not in made:
            parallel, values = PLANS[name]
            values = {
                "train__dtype": "float16",
                "train__batch_size": 12,
                "data__sources": "synthetic",
            } | values
            config = small_config(**values, **{f"parallel__{k}": x for k, x in (ALONE | parallel).items()})
            hardware = "ascend910b" if "910B" in name else "ascend910"
            export = exported(tmp_path_factory.mktemp("plan") / "export", config=config, hardware=hardware)
            size = config.parallel.data * config.parallel.tensor * config.parallel.pipeline
            stand_ins.variables(tmp_path_factory, hardware)  # built before the threads ask for them
            with ThreadPoolExecutor(2) as pool:
                list(
                    pool.map(
                        lambda rank: compile_rank(export, export / "self_check", size, rank), range(size)
                    )
                )
            made[name] = export / "self_check", size
        return made[name]

    return compiled


def assert_layouts_equal(place, rank):
    plan, theirs = RunPlan.read(place / "run_plan.json"), epath.Path(place / f"strategy_{rank}.json")
    ours = read_strategy(epath.Path(place / f"strategy/stage_{plan.stage_of_rank(rank)}.ckpt"))
    assert {
        name: x for name, x in read_strategy(theirs).items() if not name.startswith("accu_grads.")
    } == ours
    items = json.loads(theirs.read_text())["parallel_layout_item"]
    assert {name: tuple(items[name]["tensor_shape"]) for name in ours}.items() <= plan.state_shapes().items()


def simulated(place, size):
    cluster = Cluster(environment.PACKAGE, place, size)
    given = [pickle.loads((place / f"given_{rank}.pickle").read_bytes()) for rank in range(size)]

    def step(number, inputs="inputs"):
        for rank, own in zip(cluster.ranks, given, strict=True):
            rank.set((own["start"] if number == 0 else {}) | own["settings"][number])
        outputs = cluster.step([own[inputs] for own in given])
        assert len({(float(norm), bool(is_finite)) for _, norm, is_finite in outputs}) == 1
        return {"loss": float(outputs[-1][0]) / given[0]["scale"], "grad_norm": float(outputs[-1][1])}

    return cluster, given, step


@pytest.mark.parametrize("name", PLANS)
def test_mindspore_lays_out_every_rank_as_exported(compiled, name):
    place, size = compiled(name)
    for rank in range(size):
        assert_layouts_equal(place, rank)


@pytest.mark.parametrize("name", PLANS)
def test_the_compiled_graphs_train_as_jax_does(compiled, name):
    place, size = compiled(name)
    _, _, step = simulated(place, size)
    for number, jax in enumerate(json.loads((place / "expected.json").read_text())["steps"]):
        assert step(number) == pytest.approx(jax, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "passes", "matmuls_a_layer"),
    [("interleaved", 1, 18), ("2x2x2", 2, 18), ("accumulated with a table that cannot be sharded", 2, 23)],
)
def test_recomputation_repeats_just_what_the_planner_counts(compiled, name, passes, matmuls_a_layer):
    """Six matmuls go forward and twelve back. `selective` repeats none, and `full` all but the last."""
    rank = Cluster(environment.PACKAGE, *compiled(name)).ranks[0]
    count = Counter(kind for kind, _ in rank.operators("MicrobatchedPanGu"))
    layers = count["GeLUGrad"]
    assert count["Softmax"] == count["GeLU"] == count["LayerNorm"] / count["LayerNormGrad"] * layers
    assert count["GeLU"] == passes * layers
    assert count["MatMul"] == matmuls_a_layer * layers + 3 * ("Exp" in count)  # the head's


def test_stages_send_a_tensor_ranks_share_and_weights_are_gathered_narrow(compiled):
    def results(name, kind):
        rank = Cluster(environment.PACKAGE, *compiled(name)).ranks[0]
        return [x for found, (x, *_) in filter(all, rank.operators(rank.main.name)) if found == kind]

    assert [x for x in results("2x2x2", "Send") if x[0] == "f2"] == [("f2", 16 // 2, 32)] * 2
    for name, layers in (("2x2x2", 1), ("accumulated with a table that cannot be sharded", 2)):
        assert sum(x[0] == "f2" and len(x) == 3 for x in results(name, "AllGather")) == 6 * layers


def test_every_rank_of_a_stage_calls_muons_collectives_in_one_order(compiled):
    """The simulator lets each kind wait by itself, but HCCL would hang."""
    ranks = Cluster(environment.PACKAGE, *compiled("2x2x2")).ranks
    kinds = ("AllGather", "AllReduce", "ReduceScatter")
    orders = [[call for call in rank.operators("✓") if call[0] in kinds] for rank in ranks]
    assert {kind for kind, _ in orders[0]} == set(kinds)
    assert orders == [orders[0]] * 4 + [orders[4]] * 4


def test_the_910b_graph_has_fused_attention_and_only_the_910_reads_the_overflow_register(compiled):
    old, new = (
        (compiled(name)[0] / "graph_0.mindir").read_bytes()
        for name in ("2x2x2", "910B with a whole vocabulary")
    )
    assert b"FlashAttentionScoreGrad" in new and b"FlashAttentionScore" not in old
    assert b"NPUGetFloatStatusV2" in old and b"NPUGetFloatStatusV2" not in new


def test_an_overflow_on_one_rank_stops_the_update_on_all_and_leaves_no_trace(compiled):
    place, size = compiled("2x2x2")
    cluster, given, step = simulated(place, size)
    for own in given:
        own["overflowing"] = [x.copy() for x in own["inputs"]]
    given[-1]["overflowing"][4][-1] = np.inf  # the loss weights of one row
    with np.errstate(all="ignore"):
        for rank, own in zip(cluster.ranks, given, strict=True):
            rank.set(own["start"] | own["settings"][0])
        assert not any(is_finite for *_, is_finite in cluster.step([own["overflowing"] for own in given]))
    for rank, own in zip(cluster.ranks, given, strict=True):
        for name in rank.parameters.keys() & own["start"].keys() - own["settings"][0].keys():
            assert np.array_equal(rank.parameters[name], own["start"][name]), name
        own["start"] = {}
    assert step(0) == pytest.approx(json.loads((place / "expected.json").read_text())["steps"][0], rel=1e-5)


def test_dropout_is_the_same_under_a_plan_as_on_one_processor(compiled):
    place, size = compiled("2x2x2")
    _, _, step = simulated(place, size)
    environment.script("dropout.py", place.parent, cwd=place)
    alone = json.loads((place / "dropout.json").read_text())
    assert step(0, "dropout_inputs") == pytest.approx(alone["step"], rel=1e-5)
    assert alone["step"]["loss"] != pytest.approx(step(0)["loss"], rel=1e-3)
    assert alone["dropped"] == pytest.approx(0.1, abs=0.002) and alone["mean"] == pytest.approx(1, abs=0.003)
    assert alone["typical_correlation"] < 1.2 / np.sqrt(alone["tokens"])


def test_an_export_for_one_chip_is_refused_on_the_other(compiled, tmp_path_factory):
    export, variables = compiled("interleaved")[0].parent, stand_ins.variables(tmp_path_factory, "ascend910b")
    result = environment.run(environment.PYTHON, "-m", "runner", "check", cwd=export, **variables)
    assert result.returncode and "the chip is ascend910b; export again with" in result.stdout


@pytest.mark.slow
def test_first_and_last_rank_of_the_planners_200b_on_2048_chips(compile_rank, tmp_path):
    config = load_config("200b", {"data.sources": "synthetic"})
    export = exported(tmp_path / "export", config=config, chips=2048)
    for rank in (0, 2047):
        compile_rank(export, export, 2048, rank)
        assert_layouts_equal(export, rank)
