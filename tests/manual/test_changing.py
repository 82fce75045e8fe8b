"""The examples of docs/changing.md, each applied to a copy of the source and taken through the commands."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from pangu_jax.cli import PACKAGES
from tests.commands import ROOT, environment
from tests.ports.checkpoints import needs_torch

pytestmark = [pytest.mark.slow, *needs_torch]  # for Megatron's files

PAGE = (ROOT / "docs/changing.md").read_text("utf-8")
SMALL = "--config.model.hidden_size=32 --config.model.ffn_size=64 --config.model.seq_len=16"
RUN = f"{SMALL} --config.model.vocab_size=400 --config.train.steps=6 --config.optimizer.learning_rate=0.03"
PLAN = "--config.parallel.data=2 --config.parallel.tensor=2 --config.parallel.pipeline=2"

# One process for all the commands, which saves loading JAX for each.
PROGRAM = """
import json, sys
from dataclasses import replace
import jax, numpy as np
import pangu_jax
from pangu_jax import cli

train = [*sys.argv[1:], "--workdir=run"]
cli.main([*train, "--stop_at=3"])
cli.main(train)

model, (module, variables) = pangu_jax.load("run"), pangu_jax.load_flax("run")
prompt = model.encode("春天").tolist()
ids = prompt + model.generate(prompt, max_tokens=6, temperature=0).ids
found = {"source": pangu_jax.__file__, "prompt": prompt, "ids": ids, "scores": model.score(ids).logprobs}
found["flax"] = jax.nn.log_softmax(module.apply(variables, np.array([ids[:-1]]))[0]).tolist()
if getattr(module.config, "rotary", False):
    unrotated = module.clone(config=replace(module.config, rotary=False))
    found["unrotated"] = jax.nn.log_softmax(unrotated.apply(variables, np.array([ids[:-1]]))[0]).tolist()
found["scale"] = np.asarray(variables["params"]["layers_0"].get("ffn_scale", ())).tolist()
for to, flags in json.load(open("exports.json")).items():
    try:
        cli.main(["export", f"--to={to}", f"--out={to}", *flags])
    except SystemExit as refusal:
        found[to] = str(refusal)
json.dump(found, open("found.json", "w"))
"""
ASCEND = {"ascend": ["--model=run", "--chips=1"]}
EVERY_PORT = {"hf": ["--model=run"], "megatron": ["--model=run"]} | ASCEND


def section(title):
    return re.search(rf"^### {title}\n(.*?)^#+ [A-Z]", PAGE, re.S | re.M)[1]


def apply_diff(text, root):
    """Returns the files that it changed."""
    hunks = re.findall(r"^--- (\S+)\n((?:[ +].*\n)+)", text, re.M)
    for name, hunk in hunks:
        lines = hunk.splitlines(keepends=True)
        before, after = ("".join(line[1:] for line in lines if line[0] in kinds) for kinds in (" ", " +"))
        source = (root / name).read_text("utf-8")
        assert source.count(before) == 1, before
        (root / name).write_text(source.replace(before, after), "utf-8")
    return {name for name, _ in hunks}


@pytest.fixture
def checkout(tmp_path):
    for folder in (*PACKAGES, "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.nb?"))
    return tmp_path


def through_the_commands(checkout, flags, exports):
    (checkout / "exports.json").write_text(json.dumps(exports))
    command = [sys.executable, "-c", PROGRAM, *f"{flags} {RUN} {PLAN}".split()]
    done = subprocess.run(command, cwd=checkout, env=environment(8), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "data=2 tensor=2 pipeline=2" in done.stderr and "resuming from step 3" in done.stderr
    found = json.loads((checkout / "found.json").read_text())
    assert found["source"].startswith(str(checkout))

    losses = [json.loads(line)["loss"] for line in (checkout / "run/metrics.jsonl").read_text().splitlines()]
    assert len(losses) == 6 and losses[-1] < losses[0]
    # Decoding with a KV cache agrees with the whole network run at once.
    flax, ids, start = np.array(found["flax"]), found["ids"], len(found["prompt"])
    np.testing.assert_allclose(found["scores"], flax[np.arange(len(flax)), ids[1:]], atol=2e-5)
    assert ids[start:] == flax.argmax(-1)[start - 1 :].tolist()
    return found


def test_rotary_positions(checkout):
    assert len(apply_diff(section("Rotary positions"), checkout)) == 2
    found = through_the_commands(checkout, "--config=tiny --config.model.rotary=true", EVERY_PORT)
    assert np.abs(np.subtract(found["flax"], found["unrotated"])).max() > 4e-4  # twenty times that tolerance
    assert all("model.rotary" in found[port] for port in EVERY_PORT)


def test_a_new_weight_in_each_layer(checkout):
    assert len(apply_diff(section("A new weight in each layer"), checkout)) == 1
    found = through_the_commands(checkout, "--config=tiny", EVERY_PORT)
    assert len(found["scale"]) == 32 and 0.5 not in found["scale"]
    assert all("ffn_scale" in found[port] for port in EVERY_PORT)


def test_another_optimizer(checkout):
    (checkout / "lion.py").write_text(
        re.search(r"```python\n(.*?)```", section("Another optimizer"), re.S)[1]
    )
    found = through_the_commands(checkout, "--config=lion.py", ASCEND)
    assert "optimizer.transform" in found["ascend"]
