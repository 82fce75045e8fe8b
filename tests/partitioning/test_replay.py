"""The replay, on programs small enough to time by hand and on real compiled steps."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pangu_jax.training.compile_only import compile_step
from partitioning.compiled.hlo import Instruction, Module, groups_of
from partitioning.compiled.integers import Frame
from partitioning.plan import Plan
from partitioning.planner.hardware import HARDWARE
from partitioning.planner.replay import DECISION_SECONDS, replay
from partitioning.planner.roofline import Rates
from tests.models import small_config

# A product of two [1000, 1000] takes 2 s, and 1,000,000 bytes cross a link in 1 s. Memory is all but free.
SLOW = replace(
    HARDWARE["h100"],
    tflops=1e-3,
    float32_tflops=1e-3,
    memory_bandwidth=1e9,
    server_bandwidth=1e-3,
    rack_bandwidth=1e-3,
    link_efficiency=1,
)
PEAK = Rates(matmul=1, memory=1, kernel_start_seconds=0)
DOT = "bf16[1000,1000] dot(%x, %x), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
GATHER = "((bf16[1000,1000]), bf16[2000,1000]) all-gather-start(%x), replica_groups={{0,1}}"  # 2 s
FABRIC = ', backend_config={"communication_domain":"COLLECTIVE_COMMUNICATION_DOMAIN_SCALE_UP_FABRIC"}'


def computation(header, *lines):
    *lines, root = "%x = bf16[1000,1000] parameter(0)", *lines
    return "\n".join([f"{header} () {{", *(f"  {line}" for line in lines), f"  ROOT {root}", "}", ""])


def played(*lines, plan=None, before="", hardware=SLOW):
    return replay(Module(before + computation("ENTRY %main", *lines)), plan or Plan(data=2), hardware, PEAK)


def done(name):
    return f"{name}.done = bf16[2000,1000] all-gather-done({name})"


def test_a_collective_is_hidden_only_by_what_stands_between_its_start_and_its_end():
    hidden = played(f"%a = {GATHER}", f"%y = {DOT}", done("%a"))
    exposed = played(f"%a = {GATHER}", done("%a"), f"%y = {DOT}")
    assert (hidden.step_seconds, hidden.parts["exposed"]) == pytest.approx((2, 0), abs=1e-3)
    assert (exposed.step_seconds, exposed.parts["exposed"]) == pytest.approx((4, 2), abs=1e-3)


@pytest.mark.parametrize("domain, seconds", [("", 4), (FABRIC, 2)])
def test_collectives_queue_on_their_domains_stream(domain, seconds):
    result = played(f"%a = {GATHER}", f"%b = {GATHER}{domain}", done("%a"), done("%b"))
    assert (result.step_seconds, result.communication_seconds) == pytest.approx((seconds, 4), abs=1e-3)


def test_a_stage_waits_for_the_one_that_sends_to_it():
    branches = computation("%rest", "%y = bf16[1000,1000] bitcast(%x)") + computation("%work", f"%y = {DOT}")
    result = played(
        "%chip = u32[] partition-id()",
        "%y = bf16[1000,1000] conditional(%chip, %x, %x), branch_computations={%rest, %work}",
        "%z = bf16[1000,1000] collective-permute(%y), source_target_pairs={{0,1},{1,0}}",
        plan=Plan(pipeline=2),
        before=branches,
    )
    first, second = (stage.seconds for stage in result.stages)
    assert result.step_seconds == pytest.approx(4, abs=1e-3)
    assert (first["idle"], first["matmul"], first["exposed"]) == pytest.approx((2, 0, 2), abs=1e-3)
    assert (second["idle"], second["matmul"], second["decisions"]) == pytest.approx((0, 2, DECISION_SECONDS))


def test_an_update_in_place_moves_only_the_part_that_it_reads_and_writes():
    fused = computation(
        "%fused",
        "%i = s32[] parameter(1)",
        "%row = bf16[1,1000] dynamic-slice(%x, %i, %i), dynamic_slice_sizes={1,1000}",
        "%y = bf16[1000,1000] dynamic-update-slice(%x, %row, %i, %i)",
    )
    lines = "%i = s32[] constant(3)", "%y = bf16[1000,1000] fusion(%x, %i), kind=kLoop, calls=%fused"
    result = played(*lines, before=fused, hardware=replace(SLOW, memory_bandwidth=1e-9))
    assert result.step_seconds == pytest.approx(2000 + 4 + 2000)


@pytest.mark.parametrize(
    "text, expected",
    [
        ("{{0,2},{1,3}}", [[0, 2], [1, 3]]),
        ("[2,2]<=[4]", [[0, 1], [2, 3]]),
        ("[2,2]<=[2,2]T(1,0)", [[0, 2], [1, 3]]),
        ("mesh['a'=2,'b'=3] {'a'}", [[0, 3], [1, 4], [2, 5]]),
        ("mesh['a'=2,'b'=1,'c'=2] {'a','c'}", [[0, 1, 2, 3]]),
        ("mesh['a'=4] {'a':(2)2}", [[0, 1], [2, 3]]),
    ],
)
def test_each_way_of_writing_groups(text, expected):
    assert groups_of(Instruction("%a", "", "all-reduce", "", f"replica_groups={text}")).tolist() == expected


@pytest.mark.parametrize("seed", range(4))
def test_integers_are_worked_out_as_xla_does(seed):
    table = np.random.default_rng(seed).integers(-50, 50, (30, 4), np.int32)

    def program(i):
        row = jnp.asarray(table).T[i % 4, ::3] // 3 - i * jnp.arange(10)
        return jnp.where(row > 0, row % 7, jnp.concatenate([-row[5:], jnp.clip(row[:5], -9, -2)]))

    compiled = jax.jit(program).lower(0).compile()
    module = Module.of(compiled)
    frame = Frame(module, module.computations[module.entry], 0, [lambda: np.int64(seed - 2)])
    np.testing.assert_array_equal(frame.result(), compiled(seed - 2))


@pytest.mark.parametrize("plan", [Plan(microbatches=2), Plan(pipeline=2, microbatches=4)], ids=str)
def test_a_real_step_runs_each_product_as_often_as_the_model_needs(plan):
    """On a chip of one FLOP a second, the time of the matmuls counts them."""
    config = small_config(model__hidden_size=128, model__ffn_size=512, model__num_heads=1)
    chip = replace(HARDWARE["h100"], float32_tflops=1e-12, memory_bandwidth=1e9)
    result = replay(compile_step(config, plan, "cpu").module, plan, chip, PEAK)
    layer, head = 2 * 128 * (4 * 128 + 2 * 512), 2 * 128 * 101
    attention = 7 * 2 * 16 * 128  # two products forward, and five back
    assert result.parts["matmul"] * plan.chips == pytest.approx(
        8 * 16 * (4 * (3 * layer + attention) + 3 * head)
    )
    assert (result.parts["idle"] > 0.01 * result.step_seconds) == (plan.pipeline > 1)
