"""The planner's memory and time, against the real program, the real table and published runs."""

import math
from dataclasses import replace
from importlib.util import find_spec

import jax
import numpy as np
import pytest

from benchmarks.planner import accuracy
from benchmarks.planner.choices import standing
from benchmarks.planner.memory import CASES
from benchmarks.planner.runs import MEGATRON_H100, SC21, SELECTIVE_RECOMPUTATION
from pangu_jax import load_config
from pangu_jax.kernels.choice import Target
from pangu_jax.planning import hardware_named, program_of
from pangu_jax.training.compile_only import compile_step
from pangu_jax.training.step import Trainer
from partitioning.mesh import build_mesh
from partitioning.plan import Plan
from partitioning.planner.hardware import HARDWARE
from partitioning.planner.links import links_of
from partitioning.planner.search import MEMORY_MARGIN, Estimate
from partitioning.planner.ticks import ticks_of
from partitioning.schedule import schedule_for, tick_costs, useful_share
from tests.models import packed_rows, small_config, trainer_for


def estimate_of(config, hardware, plan):
    return Estimate(program_of(config, hardware), hardware, plan)


def test_the_summary_of_a_schedule_costs_what_its_whole_table_does():
    rng = np.random.default_rng(0)
    for _ in range(150):
        stages, microbatches, interleave = map(int, rng.integers(1, (9, 70, 5)))
        plan, costs = Plan(pipeline=stages, microbatches=microbatches, interleave=interleave), rng.random(3)
        table, summary = schedule_for(plan), ticks_of(plan)
        assert (summary.total, summary.slots) == (len(table.forward.chunk), table.slots), plan
        assert summary.seconds(*costs) == pytest.approx(tick_costs(table, *costs).max(axis=1).sum()), plan


def test_with_free_memory_and_links_mfu_is_the_schedules_useful_share():
    ideal = dict.fromkeys(("memory_bandwidth", "server_bandwidth", "rack_bandwidth"), 1e15)
    hardware = replace(HARDWARE["ascend910"], tflops=1e-3, matmul_efficiency=1, **ideal)
    program = program_of(load_config("200b"), hardware)
    program = replace(
        program, software=replace(program.software, minimal_remat=False)
    )  # `full` repeats every product
    for interleave, recompute in ((1, "full"), (4, "none")):
        plan = Plan(
            data=16, tensor=8, pipeline=16, microbatches=32, interleave=interleave, recompute=recompute
        )
        estimate = Estimate(program, hardware, plan)
        assert estimate.mfu == pytest.approx(useful_share(plan, estimate.program.work), rel=1e-6)


def test_an_axis_crosses_the_links_that_its_chips_places_say():
    rng, program = np.random.default_rng(1), program_of(small_config(), HARDWARE["a100"])
    for _ in range(200):
        data, stages, tensor = map(int, rng.choice([1, 2, 3, 4, 6, 8, 16], 3))
        server, servers = map(int, rng.choice([2, 4, 8], 2))
        hardware = replace(HARDWARE["a100"], chips_per_server=server, servers_per_rack=servers)
        links = links_of(program, Plan(data=data, pipeline=stages, tensor=tensor), hardware)
        chips = np.arange(data * stages * tensor).reshape(data, stages, tensor)
        for number, axis in enumerate(("data", "stage", "tensor")):
            crossed = sum(np.ptp(chips // size, axis=number).any() for size in (server, server * servers))
            assert links[axis].reach == ("within a server", "within a rack", "across racks")[crossed]


@pytest.mark.parametrize(
    "values", [{"optimizer__name": "muon"}, {"tune__method": "prompt", "tune__prompt_length": 1}], ids=str
)
def test_the_state_has_only_the_moments_that_training_keeps(values):
    config, plan = small_config(**values), Plan(data=2, tensor=2, optimizer_shard=True)
    trainer = trainer_for(config, plan)
    shapes, shardings = jax.tree.leaves(trainer.state_shapes), jax.tree.leaves(trainer.state_shardings)
    state = sum(4 * math.prod(at.shard_shape(x.shape)) for x, at in zip(shapes, shardings, strict=True))
    assert estimate_of(config, HARDWARE["a100"], plan).memory.state == pytest.approx(state, rel=0.01)


@pytest.mark.parametrize(
    ("name", "plan", "sharers"),
    [
        ("a100", Plan(), 1),
        ("a100", Plan(data=16), 8),  # 24 layers
        ("a100", Plan(data=2, tensor=4, optimizer_shard=True), 8),
        ("ascend910", Plan(data=16), 1),
        ("ascend910", Plan(data=16, optimizer_shard=True), 8),
    ],
    ids=str,
)
def test_muon_takes_the_time_of_its_products_over_the_chips_that_share_them(name, plan, sharers):
    ideal = dict.fromkeys(("memory_bandwidth", "server_bandwidth", "rack_bandwidth"), 1e15)
    hardware = replace(HARDWARE[name], tflops=1e-3, matmul_efficiency=1, **ideal)
    shape = jax.ShapeDtypeStruct((1024, 1024), "float32"), jax.ShapeDtypeStruct((1024, 4096), "float32")
    a_round = [
        jax.jit(lambda x: (gram := x @ x.T) @ gram @ x).lower(x).cost_analysis()["flops"] for x in shape
    ]
    flops = 24 * 5 * (4 * a_round[0] + 2 * a_round[1])
    assert estimate_of(load_config("350m"), hardware, plan).time.update == pytest.approx(
        flops / 1e9 / sharers, rel=1e-4
    )


def test_a_collective_runs_at_the_rate_of_its_slowest_link():
    hardware = replace(HARDWARE["a100"], cluster_bandwidth=2, link_efficiency=1)
    links = links_of(program_of(small_config(), hardware), Plan(data=4, pipeline=4, tensor=8), hardware)
    assert links["tensor"].gather(8e12) == pytest.approx(7000 / 300, rel=1e-4)
    assert links["stage"].send(1e12) == pytest.approx(1000 / 25, rel=1e-4)
    assert links["data"].gather(4e12) == pytest.approx(3000 / 2, rel=1e-4)


def first_scan(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "scan":
            return equation
        if equation.primitive.name == "shard_map":
            return first_scan(equation.params["jaxpr"])
    raise AssertionError("the step has no loop over ticks")


@pytest.mark.parametrize(
    "plan",
    [
        Plan(data=2, microbatches=2, optimizer_shard=True, recompute="full"),
        Plan(tensor=2, pipeline=2, microbatches=8, interleave=2, recompute="selective"),
        Plan(data=2, tensor=2, pipeline=2, microbatches=4, optimizer_shard=True, recompute="none"),
    ],
    ids=str,
)
def test_memory_is_what_the_executor_holds_and_carries_from_tick_to_tick(plan):
    sizes = {"num_layers": 8, "hidden_size": 128, "ffn_size": 512, "seq_len": 256}
    config = small_config(train__batch_size=32, **{f"model__{name}": size for name, size in sizes.items()})
    trainer = Trainer(config, plan, build_mesh(plan, jax.devices()[: plan.chips]), Target("gpu", False))
    memory = estimate_of(config, hardware_named("t4"), plan).memory
    shapes, shardings = jax.tree.leaves(trainer.state_shapes), jax.tree.leaves(trainer.state_shardings)
    state = sum(4 * math.prod(at.shard_shape(x.shape)) for x, at in zip(shapes, shardings, strict=True))
    assert memory.state == pytest.approx(state, rel=1e-4)

    step = jax.make_jaxpr(trainer.gradients)(
        trainer.state_shapes.weights, packed_rows(config.model, 32), 1, 1.0
    )
    carried = sum(x.aval.size * x.aval.dtype.itemsize for x in first_scan(step.jaxpr).outvars)
    in_transit = 2 * 4 * 32 * 256 * 128 / (plan.data * plan.microbatches * plan.tensor)
    assert memory.activations + memory.gradients == pytest.approx(carried - in_transit, rel=0.03)


@pytest.mark.slow
@pytest.mark.skipif(find_spec("jax_plugins") is None, reason="needs the cuda extra, though no GPU")
@pytest.mark.parametrize("case", [CASES[2], CASES[9]], ids=lambda case: case.model)
def test_memory_is_within_the_planners_margin_of_the_h100_compilers(case):
    compiled = compile_step(case.config, case.estimate.plan, case.chip)
    # Above the margin, a plan that is said to fit could run out of memory. Far below, one is passed over.
    assert 0.9 < compiled.memory_gib / case.estimate.memory_gib < MEMORY_MARGIN


@pytest.mark.parametrize(
    ("runs", "constants"), [(SC21, accuracy.A100_CONSTANTS), (MEGATRON_H100, accuracy.H100_CONSTANTS)]
)
def test_the_tables_efficiencies_are_the_fitted_ones(runs, constants):
    fitted = accuracy.fit(runs, constants)
    for name in constants:
        assert getattr(HARDWARE[fitted.name], name) == pytest.approx(getattr(fitted, name), abs=0.002)


def test_step_times_of_runs_that_were_not_fitted():
    held_out = [run.predicted() for run in SELECTIVE_RECOMPUTATION]
    assert np.abs(accuracy.errors(SELECTIVE_RECOMPUTATION, held_out)).mean() < 0.05
    left_out = accuracy.leave_one_out(MEGATRON_H100, accuracy.H100_CONSTANTS)
    assert np.abs(accuracy.errors(MEGATRON_H100, left_out)).mean() < 0.10


@pytest.mark.slow
def test_hand_tuned_plans_fit_and_are_near_the_best():
    results = {
        f"{r.hardware} {r.name}": standing(r) for r in (*SC21, *SELECTIVE_RECOMPUTATION, *MEGATRON_H100)
    }
    assert max(result.slowdown for result in results.values() if not result.problem) < 0.12
    # docs/planner.md says why.
    assert [name for name, result in results.items() if not result.published.fits] == ["a100 1T selective"]
    assert [name for name, result in results.items() if result.problem] == ["h100 70B"]
