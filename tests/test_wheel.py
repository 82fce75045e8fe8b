"""What a wheel holds, and that it trains away from the checkout."""

import subprocess
import sys
import zipfile

import pytest

from tests.commands import ROOT, environment

pytestmark = pytest.mark.slow

PACKAGES = {
    "pangu_jax": "pangu_jax",
    "partitioning": "partitioning",
    "input_pipeline": "input_pipeline",
    "ascend_bridge": "ascend_bridge",
    "configs": "pangu_jax/configs",
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True
    )
    return next(folder.glob("*.whl"))


def test_it_holds_every_file_of_the_packages_and_nothing_else(wheel):
    wanted = {
        f"{place}/{file.relative_to(ROOT / folder)}"
        for folder, place in PACKAGES.items()
        for file in (ROOT / folder).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == wanted
    assert {"pangu_jax/configs/sample.txt", "pangu_jax/evaluation/wordings.toml"} < wanted


def test_once_installed_it_trains_in_any_folder(wheel, tmp_path):
    site = tmp_path / "我的 site"
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-compile", f"--target={site}", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    options = {"cwd": tmp_path, "env": environment(PYTHONPATH=str(site)), "text": True}
    subprocess.run([site / "bin/pangu", "--config=tiny", "--stop_at=2"], check=True, **options)
    assert str(site / "pangu_jax/configs/sample.txt") in (tmp_path / "runs/tiny/run.json").read_text("utf-8")

    ask = "from input_pipeline.io.extras import require_extra; require_extra('serve', 'absent')"
    message = subprocess.run([sys.executable, "-c", ask], capture_output=True, **options).stderr
    assert f'pip install "pangu-jax[serve] @ {wheel.as_uri()}"' in message
