"""The step compiled for H100 has no fault, and the checks that say so can find one."""

from importlib.util import find_spec

import jax
import jax.numpy as jnp
import pytest

from benchmarks.gpu import program as gpu_program
from benchmarks.gpu.compile_at_scale import CASES
from pangu_jax.kernels.xla.attention import plain_attention
from pangu_jax.planning import hardware_named, program_of
from pangu_jax.training.compile_only import compile_step
from partitioning.compiled.hlo import Module
from partitioning.compiled.summary import Collective, collectives
from partitioning.plan import Plan
from tests.models import small_config


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("jax_plugins"), reason="needs the cuda extra, though no GPU")
@pytest.mark.parametrize("case", CASES[:4], ids=lambda case: f"{case.model}-{case.optimizer}")
def test_the_h100_program_has_no_fault(case):
    compiled = compile_step(case.config, case.plan, "h100")
    assert gpu_program.faults(case.config, case.plan, compiled.module) == []


def test_a_plain_program_has_each_fault():
    config = small_config(model__seq_len=1024, model__num_heads=2)

    def plain(q, table):
        mixed = plain_attention(q, q, q, jnp.zeros(q.shape[:2], int), None)
        return mixed.reshape(-1, 32) @ table.T

    shapes = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((8, 1024, 2, 16), (101, 32)))
    found = " ".join(gpu_program.faults(config, Plan(), Module.of(jax.jit(plain).lower(*shapes).compile())))
    for fault in ("is not fused", "3 of 3 matmuls are not bfloat16", "scores are stored", "logits is stored"):
        assert fault in found


@pytest.mark.parametrize("case", CASES[:2], ids=lambda case: case.optimizer)
def test_one_more_collective_or_a_larger_one_is_a_fault(case):
    needed = gpu_program.needs(program_of(case.config, hardware_named("h100")), case.plan)
    sent = [Collective(x.kind, 8, int(x.result_bytes), x.in_loop, x.times) for x in needed]
    assert not any(gpu_program.collective_faults(needed, sent))
    for place, one in enumerate(sent):
        for worse in (one._replace(times=one.times + 1), one._replace(result_bytes=2 * one.result_bytes)):
            if one.result_bytes > 100:
                changed = [*sent[:place], worse, *sent[place + 1 :]]
                assert any(one.kind in fault for fault in gpu_program.collective_faults(needed, changed))


@pytest.mark.parametrize("result", ["f32[50,10]{0,1}", "((f32[50,10]{0,1}), f32[50,10]{0,1})"])
def test_an_all_reduce_counts_once_in_either_of_xlas_forms(result):
    line = f"  ROOT %start = {result} all-reduce-start(%x), replica_groups=[4,8]<=[32]"
    assert collectives(Module(f"ENTRY %main () {{\n{line}\n}}")) == [Collective("all-reduce", 8, 2000, False)]
