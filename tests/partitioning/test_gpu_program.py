"""The step compiled for H100 has no fault, and the checks that say so can find one."""

from importlib.util import find_spec

import jax
import jax.numpy as jnp
import pytest

from benchmarks.gpu import program as gpu_program
from pangu_jax import load_config
from pangu_jax.kernels.xla.attention import plain_attention
from pangu_jax.planning import hardware_named, program_of
from pangu_jax.training.compile_only import compile_step
from partitioning.compiled.hlo import Module
from partitioning.compiled.summary import Collective, collectives
from partitioning.plan import Plan
from partitioning.planner.replay import replay
from partitioning.planner.search import Estimate
from tests.models import small_config

needs_cuda = pytest.mark.skipif(not find_spec("jax_plugins"), reason="needs the cuda extra, though no GPU")
SHARDED = {"optimizer_shard": True}
# The paper's widths and plans, with few layers to keep the compile short. Each hides this much or more.
CASES = {
    "prefetch": ("2.6b", 25, 1024, Plan(data=512, **SHARDED), {}, 0.4),
    "lanes": (
        "200b",
        8,
        1024,
        Plan(data=8, tensor=8, pipeline=2, microbatches=32, interleave=2, **SHARDED),
        {},
        0.75,
    ),
    "float8": ("2.6b", 2, 64, Plan(data=8, microbatches=2, **SHARDED), {"train.dtype": "float8"}, 0),
    "muon": ("350m", 2, 32, Plan(data=2, tensor=2, recompute="selective"), {}, 0),
}


@pytest.mark.slow
@needs_cuda
@pytest.mark.parametrize("case", CASES)
def test_the_h100_program_has_no_fault_and_hides_its_collectives(case):
    name, layers, rows, plan, fields, least_hidden = CASES[case]
    config = load_config(name, {"model.num_layers": layers, "train.batch_size": rows} | fields)
    compiled, hardware = compile_step(config, plan, "h100"), hardware_named("h100")
    assert gpu_program.faults(config, plan, compiled.module) == []
    if least_hidden:
        played = replay(compiled.module, plan, hardware)
        assert 1 - played.parts["exposed"] / played.communication_seconds > least_hidden
        predicted = Estimate(program_of(config, hardware), hardware, plan)
        assert predicted.time.total == pytest.approx(played.step_seconds, rel=0.1)


def test_a_plain_program_has_each_fault():
    config = small_config(model__seq_len=1024, model__num_heads=2)

    def plain(q, table):
        mixed = plain_attention(q, q, q, jnp.zeros(q.shape[:2], int), None)
        return mixed.reshape(-1, 32) @ table.T

    shapes = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((8, 1024, 2, 16), (101, 32)))
    found = " ".join(gpu_program.faults(config, Plan(), Module.of(jax.jit(plain).lower(*shapes).compile())))
    for fault in ("is not fused", "is not in bfloat16", "scores are stored", "logits is stored"):
        assert fault in found


@pytest.mark.parametrize("result", ["f32[50,10]{0,1}", "((f32[50,10]{0,1}), f32[50,10]{0,1})"])
def test_an_all_reduce_counts_once_in_either_of_xlas_forms(result):
    line = f"  ROOT %start = {result} all-reduce-start(%x), replica_groups=[4,8]<=[32]"
    assert collectives(Module(f"ENTRY %main () {{\n{line}\n}}")) == [Collective("all-reduce", 8, 2000, False)]
