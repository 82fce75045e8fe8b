"""No signal, damaged old file or failed housekeeping costs the runner a trained step."""

import json
import os
import random
import shutil
import signal
import time

import portpicker
import psutil
import pytest

from ascend_bridge.runner.folder import Checkpoints
from input_pipeline.io.errors import UserError
from pangu_jax.ports.importing import import_weights
from tests.ascend_bridge import environment
from tests.ascend_bridge.runs import exported, metrics_of
from tests.models import small_config

pytestmark = environment.needs_mindspore


def endless_run(folder, **values):
    settings = {"train__steps": 100_000, "train__checkpoint_every": 100_000, "train__eval_every": 100_000}
    config = small_config(data__sources="synthetic", model__num_layers=1, **settings | values)
    return exported(folder / "export", config=config)


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.01)


def trained_past(export, step):
    return lambda: (export / "metrics.jsonl").read_text().count("\n") > step


def assert_saved_all(export):
    steps = [line["step"] for line in metrics_of(export)]
    assert steps == list(range(1, Checkpoints(export).steps()[-1] + 1)) and len(steps) < 100_000


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    plan = {"parallel__data": 2, "parallel__optimizer_shard": False, "parallel__microbatches": 1}
    return endless_run(tmp_path_factory.mktemp("two"), **plan)


def test_two_ranks_save_one_step_on_a_signal_and_fall_back_together(two_ranks, tmp_path):
    export, draw = shutil.copytree(two_ranks, tmp_path / "export"), random.Random(0)
    # A job scheduler signals every process, msrun included, and may do so again during the save.
    with environment.launched(export) as launcher:
        wait_until(trained_past(export, draw.randrange(3, 30)), launcher)
        processes = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGTERM):
            environment.signal_each(processes, number)
            time.sleep(draw.random() / 20)
        assert launcher.wait() == 0 and not environment.alive(processes)
    assert_saved_all(export)

    # Only rank 0's file of a later checkpoint is damaged, and only rank 0 gets the next signal.
    checkpoints = Checkpoints(export)
    (saved,) = checkpoints.steps()
    later = shutil.copytree(checkpoints.path_of(saved), checkpoints.path_of(saved + 1))
    progress = json.loads((later / "progress.json").read_text())
    (later / "progress.json").write_text(json.dumps(progress | {"step": saved + 1}))
    os.truncate(checkpoints.rank_file(saved + 1, 0), 1000)
    port = portpicker.pick_unused_port()
    msrun = f"msrun --worker_num=2 --local_worker_num=2 --master_port={port} --join=True"
    with environment.launched(export, *msrun.split(), "python3", "-m", "runner", "train") as launcher:
        wait_until(trained_past(export, saved + 2), launcher)
        workers = psutil.Process(launcher.pid).children(recursive=True)
        environment.signal_each([x for x in workers if x.environ().get("MS_NODE_ID") == "0"], signal.SIGTERM)
        assert launcher.wait() == 0
    assert f"resuming from step {saved}\n" in (export / "worker_1.log").read_text()
    assert (export / f"checkpoints/step_{saved + 1}.damaged/rank_1/state.safetensors").exists()
    assert_saved_all(export)


def test_a_signal_during_the_self_check_leaves_no_process_behind(two_ranks, tmp_path):
    export = shutil.copytree(two_ranks, tmp_path / "export")
    with environment.launched(export) as launcher:
        wait_until((export / "logs/check/worker_1.log").exists, launcher)
        processes = psutil.Process(launcher.pid).children(recursive=True)
        worker = next(x.environ() for x in processes if x.environ().get("MS_ROLE") == "MS_WORKER")
        launcher.terminate()
        assert launcher.wait() == 0 and not environment.alive(processes)
    assert worker["HCCL_CONNECT_TIMEOUT"] == worker["MS_TOPO_TIMEOUT"] == "7200"
    assert not metrics_of(export) and not (export / "logs/train").exists()


def test_a_worker_that_fails_before_joining_ends_the_launch_with_its_error(two_ranks, tmp_path):
    export = shutil.copytree(two_ranks, tmp_path / "export")
    launch = export / "runner/launch.py"
    launch.write_text(launch.read_text() + "SCHEDULER_GRACE_SECONDS = 1\n")
    (export / "runner/cluster.py").write_text(
        "import os, sys, time\n"
        "time.sleep(1 if os.environ['MS_ROLE'] == 'MS_WORKER' else 7200)\n"
        "sys.exit('error: the chip is busy')\n"
    )
    result = environment.launch(export)
    assert (
        result.returncode and "the chip is busy (from" in result.stdout and "Traceback" not in result.stdout
    )


@pytest.fixture(scope="module")
def six_steps(tmp_path_factory):
    """It holds the checkpoints of steps 2, 4 and 6."""
    values = {"train__checkpoint_every": 2, "train__keep_checkpoints": 3, "train__eval_every": 50}
    export = endless_run(tmp_path_factory.mktemp("one"), **values)
    environment.succeeded(environment.runner(export, "train", "--stop_at=6"))
    return export


def test_a_run_passes_over_damaged_checkpoints_and_saves_on_ctrl_c(six_steps, tmp_path):
    export = shutil.copytree(six_steps, tmp_path / "export")
    checkpoints, before = Checkpoints(export), metrics_of(export)
    (checkpoints.path_of(2) / "progress.json").write_text("")
    content = bytearray(checkpoints.rank_file(6, 0).read_bytes())
    content[-100] ^= 1
    checkpoints.rank_file(6, 0).write_bytes(content)
    with pytest.raises(UserError, match="checksum differs"):
        import_weights("mindspore", export, tmp_path / "back")
    import_weights("mindspore", f"{export}@4", tmp_path / "back")
    with environment.launched(export) as launcher:
        wait_until(trained_past(export, 12), launcher)
        os.killpg(launcher.pid, signal.SIGINT)  # as a terminal does
        output = launcher.stdout.read()
        assert launcher.wait() == 0, output
    assert "checksum" in output and "step_6.damaged" in output and "resuming from step 4" in output
    assert "step_2/progress.json is damaged" in output
    assert [line["loss"] for line in metrics_of(export)[:6]] == [line["loss"] for line in before]
    assert_saved_all(export)


def test_without_a_sound_checkpoint_nothing_is_moved_or_started_again(six_steps, tmp_path):
    export = shutil.copytree(six_steps, tmp_path / "export")
    for step in (2, 4, 6):
        Checkpoints(export).rank_file(step, 0).unlink()
    result = environment.runner(export, "train")
    assert result.returncode and "step_6/rank_0" in result.stdout and "Traceback" not in result.stdout
    assert Checkpoints(export).steps() == [2, 4, 6] and len(metrics_of(export)) == 6


def test_the_steps_before_a_bad_batch_are_saved_even_without_a_metrics_file(six_steps, tmp_path):
    export = shutil.copytree(six_steps, tmp_path / "export")
    source = export / "runner/data.py"
    source.write_text(
        source.read_text() + "sound = Data.rows\n"
        "Data.rows = lambda self, step: (x := sound(self, step))._replace(\n"
        "    weights=x.weights * (np.nan if step == 8 else 1))\n"
    )
    (export / "metrics.jsonl").unlink()
    result = environment.runner(export, "train")
    assert result.returncode and "add 8 to skip_steps" in result.stdout
    assert Checkpoints(export).steps()[-1] == metrics_of(export)[-1]["step"] == 7


def test_damaged_validation_rows_are_refused_before_the_first_step(six_steps, tmp_path):
    export = shutil.copytree(six_steps, tmp_path / "export")
    os.truncate(export / "data/validation.npz", 100)
    result = environment.runner(export, "train")
    assert result.returncode and "validation.npz" in result.stdout and "Traceback" not in result.stdout
    assert len(metrics_of(export)) == 6
