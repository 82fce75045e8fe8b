"""Imports go one way, and what must start quickly loads no JAX."""

import ast
import subprocess
import sys

import pytest

from tests.commands import ROOT

OURS = {"pangu_jax", "partitioning", "input_pipeline", "ascend_bridge"}
JAX = {"jax", "flax", "optax", "orbax"}


def imported_by(folder):
    names = set()
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                names.add(node.module)
    assert names
    return {name.partition(".")[0] for name in names}


@pytest.mark.parametrize(
    "folder, forbidden",
    [
        ("partitioning", {"pangu_jax", "ascend_bridge"}),
        ("input_pipeline", OURS - {"input_pipeline"} | JAX),
        ("ascend_bridge", {"pangu_jax"} | JAX),
        ("ascend_bridge/runner", OURS | JAX),
    ],
)
def test_a_package_does_not_import_what_is_above_it(folder, forbidden):
    assert not imported_by(folder) & forbidden


def test_the_model_names_no_mesh_axis():
    for file in (ROOT / "pangu_jax/model").glob("*.py"):
        strings = {n.value for n in ast.walk(ast.parse(file.read_text())) if isinstance(n, ast.Constant)}
        assert not strings & {"data", "stage", "tensor"}, file


def test_the_config_the_commands_and_the_input_pipeline_load_no_jax():
    program = """
import importlib, pkgutil, sys
import input_pipeline, pangu_jax.cli, pangu_jax.config
for package in (pangu_jax.cli, input_pipeline):
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
print(sorted({"jax", "grain"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).strip() == "[]"


def test_training_loads_no_other_framework():
    program = (
        "import sys, pangu_jax.training.run; print({'torch', 'tensorflow', 'boto3'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).strip() == "set()"
