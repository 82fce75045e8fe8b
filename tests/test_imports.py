"""Imports go one way, and what must start quickly loads no JAX."""

import ast
import subprocess
import sys
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.commands import ROOT

OURS = {"pangu_jax", "partitioning", "input_pipeline", "ascend_bridge"}
JAX = {"jax", "flax", "optax", "orbax"}


@cache
def imports():
    """What each module imports, at its top or inside a function."""
    files = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
        for package in OURS
        for file in (ROOT / package).rglob("*.py")
    }
    found = {module: set() for module in files}
    for module, file in files.items():
        package = ".".join(file.parent.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                found[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                found[module] |= {x if (x := f"{source}.{a.name}") in files else source for a in node.names}
    return found


def is_within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def reached_from(*packages):
    """Every module that theirs import, directly or through others."""
    reached, waiting = set(), [module for module in imports() if is_within(module, *packages)]
    assert waiting
    while waiting:
        new = imports().get(waiting.pop(), set()) - reached
        reached |= new
        waiting += new
    return reached


@pytest.mark.parametrize(
    "package, forbidden",
    [
        ("partitioning", {"pangu_jax", "ascend_bridge"}),
        ("input_pipeline", OURS - {"input_pipeline"} | JAX),
        ("input_pipeline.io", {f"input_pipeline.{x}" for x in ("readers", "tokenizer", "dataset", "corpus")}),
        ("ascend_bridge", {"pangu_jax"} | JAX),
        ("ascend_bridge.runner", OURS - {"ascend_bridge"} | JAX),
        ("pangu_jax.kernels", {"pangu_jax.model"}),
        ("pangu_jax.model.network", {"partitioning"}),  # it is handed its collectives, and knows no mesh
        ("pangu_jax.storage", {"ascend_bridge"}),
        ("pangu_jax.ports.huggingface", {"ascend_bridge"}),
        ("pangu_jax.ports.megatron", {"ascend_bridge"}),
        ("pangu_jax.inference", {"pangu_jax.training", "pangu_jax.tuning"}),
    ],
)
def test_a_package_does_not_reach_what_is_above_it(package, forbidden):
    assert not {module for module in reached_from(package) if is_within(module, *forbidden)}


def test_the_runner_imports_only_its_own_files_since_it_travels_alone():
    ours = {module for module in reached_from("ascend_bridge.runner") if is_within(module, *OURS)}
    assert all(is_within(module, "ascend_bridge.runner") for module in ours)


@pytest.mark.parametrize("depth", [2, 9], ids=["folders", "modules"])
def test_no_imports_go_round_in_a_circle(depth):
    def unit(module):
        return ".".join(module.split(".")[:depth])

    graph = {}
    for module, imported in imports().items():
        graph.setdefault(unit(module), set()).update(set(map(unit, imported)) - {unit(module)})
    TopologicalSorter(graph).prepare()  # its error names the circle


def test_the_config_the_commands_and_the_input_pipeline_load_no_jax():
    program = """
import importlib, pkgutil, sys
import input_pipeline, pangu_jax.cli, pangu_jax.config
for package in (pangu_jax.cli, pangu_jax.config, input_pipeline):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module.name.endswith(".spark"):
            importlib.import_module(module.name)
print(sorted({"jax", "grain"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).strip() == "[]"


def test_training_loads_no_other_framework():
    program = (
        "import sys, pangu_jax.training.run; print({'torch', 'tensorflow', 'boto3'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).strip() == "set()"
