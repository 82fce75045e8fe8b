"""The real 200B step, for chips that are not here."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from benchmarks.gpu.program import attention_faults
from pangu_jax import load_config
from pangu_jax.training.compile_only import compile_step, lower_step
from partitioning.plan import Plan
from tests.commands import ROOT

AUTHORS_SIZES = {"data": 16, "tensor": 8, "pipeline": 16, "microbatches": 32}
OURS = AUTHORS_SIZES | {"interleave": 4, "optimizer_shard": True, "recompute": "selective"}
ON_VIRTUAL_CPUS = """
import json, sys
from pangu_jax import load_config
from pangu_jax.training.compile_only import compile_step
from partitioning.plan import Plan

config = load_config("200b", {"train.dtype": "bfloat16"})
compiled = compile_step(config, Plan(**json.loads(sys.argv[1])), "cpu")
print(json.dumps([compiled.program.memory_analysis().argument_size_in_bytes, compiled.collectives]))
"""


def test_200b_lowers_for_tpu_with_the_fused_kernel():
    program = lower_step(load_config("200b"), Plan(**OURS), "tpu").as_text()
    assert "splash_mha_fwd_segmented" in program and "splash_mha_dkv_segmented" in program
    # As on a GPU: three phases that gather, one that sends both ways, and three that scatter.
    assert program.count("stablehlo.collective_permute") == 3 + 2 + 3
    assert "x16384x8192xbf16" not in program  # no stack of gathered weights


@pytest.mark.slow
def test_200b_compiles_on_2048_virtual_devices():
    command = [sys.executable, "-c", ON_VIRTUAL_CPUS, json.dumps(OURS | {"interleave": 1})]
    state_bytes, sent = json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ))
    assert state_bytes == pytest.approx(12 * 207e9 / 2048, rel=0.1)
    assert {group for _, group, _, in_loop, _ in sent if in_loop} == {2, 8}  # neighbours, and a server


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("jax_plugins"), reason="needs the cuda extra, though no GPU")
@pytest.mark.parametrize(
    "name, plan, most_gib",
    [("200b", Plan(**OURS), 30), ("13b", Plan(data=8, microbatches=64, optimizer_shard=True), 75)],
)
def test_the_h100_program_fits(name, plan, most_gib):
    compiled = compile_step(load_config(name), plan, "h100")
    assert compiled.memory_gib < most_gib
    assert not list(attention_faults(compiled.module))
