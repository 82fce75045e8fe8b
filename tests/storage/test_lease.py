"""Two trainers on one run folder in an object store. The quick tests keep the lease on a disk."""

import errno
import fcntl
import itertools
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from etils import epath

from input_pipeline.io.errors import UserError
from pangu_jax.storage import lease
from pangu_jax.storage.lease import Lease
from pangu_jax.storage.run_folder import RunFolder
from tests.commands import ROOT, environment
from tests.input_pipeline.object_stores import emulated_gcs, emulated_s3


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.01)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 3600)
    return epath.Path(tmp_path)


def test_a_second_trainer_is_refused_until_the_first_has_ended(run):
    first, second = Lease(run), Lease(run)
    with first.held():
        with pytest.raises(UserError, match="another process is training"), second.held():
            pass
        first.confirm()
    with second.held():
        second.confirm()


def test_of_two_that_start_together_one_is_refused(run, monkeypatch):
    monkeypatch.setattr(Lease, "_newest", lambda _: 0)
    with Lease(run).held(), pytest.raises(UserError, match="another process is training"), Lease(run).held():
        pass


def test_a_trainer_that_fell_silent_is_replaced_and_may_not_write_again(run, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.05)
    first = Lease(run)
    monkeypatch.setattr(first, "_renew", lambda _: None)
    with first.held(), Lease(run).held(), pytest.raises(UserError, match="taken over"):
        first.confirm()


@pytest.mark.parametrize("content", [b"99999999999", b"", b"damaged"])
def test_a_wrong_clock_or_a_damaged_lease_does_not_block_the_run(run, monkeypatch, content):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.05)
    (run / ".lease").mkdir()
    (run / ".lease/7").write_bytes(content)
    with (ours := Lease(run)).held():
        ours.confirm()


def test_a_live_trainer_whose_clock_is_far_behind_is_not_replaced(run, monkeypatch):
    ticks, read = itertools.count(1), Lease._read
    monkeypatch.setattr(lease, "_now", lambda: b"%d" % next(ticks))
    monkeypatch.setattr(Lease, "_renew", lambda *_: None)
    first, second = Lease(run), Lease(run)
    monkeypatch.setattr(second, "_read", lambda: (first._write(lease._now()), read(second))[1])
    with first.held(), pytest.raises(UserError, match="another process is training"), second.held():
        pass


def test_a_request_whose_answer_was_lost_still_takes_the_lease(run, monkeypatch):
    def pipe_file(path, content, mode="overwrite"):
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_bytes(content)
        if mode == "create":
            raise FileExistsError  # as the second try finds

    ours = Lease(run)
    ours._store = SimpleNamespace(pipe_file=pipe_file, cat_file=lambda path: Path(path).read_bytes())
    with ours.held():
        ours.confirm()


def test_without_flock_a_second_trainer_is_refused_and_a_crash_does_not_lock_the_run(
    run, tmp_path, monkeypatch
):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with RunFolder(tmp_path / "run").claimed():
        with pytest.raises(UserError, match="another process is"), RunFolder(tmp_path / "run").claimed():
            pass
        crashed = shutil.copytree(
            tmp_path / "run", tmp_path / "crashed", ignore=shutil.ignore_patterns("*.partial")
        )
        monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.05)
        with (again := RunFolder(crashed)).claimed():
            again.confirm_claim()


TWO_TRAINERS = """
import sys
from input_pipeline.io.errors import UserError
from pangu_jax.storage import lease
from pangu_jax.storage.run_folder import RunFolder

lease.RENEW_SECONDS, lease.EXPIRY_SECONDS = 0.2, 3600
first, second = RunFolder(sys.argv[1]), RunFolder(sys.argv[1])
with first.claimed():
    try:
        with second.claimed():
            print("both")
    except UserError as error:
        print(error)
with second.claimed():
    second.confirm_claim()
    try:
        first.confirm_claim()
    except UserError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize("emulated", [emulated_s3, emulated_gcs])
def test_a_run_folder_in_a_store_has_one_trainer_at_a_time(emulated):
    with emulated() as (url, env):
        command = [sys.executable, "-c", TWO_TRAINERS, f"{url}/run"]
        refusal, replaced = subprocess.check_output(command, env=environment(**env), cwd=ROOT).splitlines()
    assert b"another process is training" in refusal and b"has taken over" in replaced
