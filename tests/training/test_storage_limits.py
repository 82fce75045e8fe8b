import shutil
import subprocess
import time

import numpy as np
import pytest

from input_pipeline.io.errors import UserError
from pangu_jax.storage.shard_writer import ShardWriter
from tests.commands import command_line, environment, succeeds
from tests.runs import flags, metrics, run_config, saved_steps, stored


def test_the_clock_saves_too_but_no_step_waits_for_a_slow_save(train_on, tmp_path, monkeypatch):
    write = ShardWriter.write

    def slow(*args):
        while (tmp_path / "metrics.jsonl").read_text().count("\n") < 4:
            time.sleep(0.01)
        write(*args)

    monkeypatch.setattr(ShardWriter, "write", slow)
    train_on(1, run_config(train__checkpoint_minutes=1e-9), tmp_path, stop_at=4)
    assert saved_steps(tmp_path) == [1, 4]


def test_free_space_is_checked_before_the_first_step(train_on, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100_000))
    with pytest.raises(UserError, match=r"0\.0001 GB free, but the run needs .* for 4 checkpoints"):
        train_on(1, run_config(), tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_folder_of_other_files_is_left_alone(train_on, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(UserError, match="not a run folder"):
        train_on(1, run_config(), tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a small file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.slow
def test_a_disk_that_fills_during_a_save_loses_nothing(small_disk, unbroken):
    run, filler = small_disk / "run", small_disk / "filler"
    succeeds(*flags(run), "--stop_at=5")
    command = command_line(*flags(run))
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("plan:"))  # past the check for room
        filler.write_bytes(bytes(shutil.disk_usage(small_disk).free - 50_000))
        message = process.stderr.read()
    assert process.returncode == 1 and "Traceback" not in message, message
    assert "No space left" in message and str(run / "checkpoints/10") in message
    assert saved_steps(run) == [5]
    filler.unlink()
    succeeds(*flags(run))
    assert metrics(run) == metrics(unbroken)
    np.testing.assert_equal(stored(run), stored(unbroken))
