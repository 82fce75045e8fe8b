import errno
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from etils import epath

from input_pipeline.io import output
from input_pipeline.io.errors import UserError
from input_pipeline.io.output import whole_folder, write_whole
from tests.commands import ROOT

WRITERS = {
    "file": "with whole_file(out) as draft:\n draft.write_text('half'); pause()",
    "folder": "with whole_folder(out, 'manifest') as draft:\n (draft / 'a').write_text('half'); pause()",
    "thread": """
def write():
    with whole_file(out) as draft:
        draft.write_text('half'); pause()
with drafts_removed_on_sigterm():
    thread = threading.Thread(target=write); thread.start(); thread.join()
""",
    "worker": """
from input_pipeline.io.workers import process_pool
task = f'''
import time
from input_pipeline.io.output import epath, whole_file
with whole_file(epath.Path({str(out)!r})) as draft:
    draft.write_text('half'); print(flush=True); time.sleep(600)
'''
with process_pool(1) as pool:
    pool.submit(exec, task, {}).result()
""",
    "moving": """
out.mkdir()
rename = pathlib.Path.rename
pathlib.Path.rename = lambda file, to: pause() if file.name == 'manifest' else rename(file, to)
with whole_folder(out, 'manifest') as draft:
    (draft / 'manifest').write_text('old'); (draft / 'old').write_text('old')
""",
}
PRELUDE = """
import pathlib, sys, threading
from etils import epath
from input_pipeline.io.output import *
out = epath.Path(sys.argv[1])
def pause():
    print(flush=True); sys.stdin.read()
"""


@contextmanager
def paused_writer(kind, out):
    command = [sys.executable, "-c", PRELUDE + WRITERS[kind], out]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


def names(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def write_folder(out):
    with whole_folder(epath.Path(out), "manifest") as draft:
        (draft / "manifest").write_text("new")


@pytest.mark.parametrize("kind", ["file", "folder", "thread", "worker"])
def test_sigterm_removes_the_draft(tmp_path, kind):
    with paused_writer(kind, tmp_path / "out") as process:
        assert names(tmp_path)
        process.terminate()
        assert process.wait() == -signal.SIGTERM
        process.stdout.read()  # which a worker holds open until it has ended too
    assert names(tmp_path) == []


@pytest.mark.parametrize("kind", ["file", "folder", "moving"])
def test_a_rerun_sweeps_what_a_killed_process_left(tmp_path, kind):
    with paused_writer(kind, tmp_path / "out") as process:
        process.kill()
    write_folder(tmp_path / "out")
    assert names(tmp_path) == ["out", "out/manifest"]


def test_a_file_that_the_user_added_to_an_unfinished_folder_stays(tmp_path):
    with paused_writer("moving", tmp_path / "out") as process:
        process.kill()
    (tmp_path / "out/notes").write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        write_folder(tmp_path / "out")
    assert (tmp_path / "out/notes").read_text() == "mine"


def test_the_draft_of_a_live_process_stays(tmp_path):
    with paused_writer("folder", tmp_path / "out") as process:
        write_whole(epath.Path(tmp_path, "other"), b"")
    assert process.returncode == 0
    assert names(tmp_path) == ["other", "out", "out/a"]


def test_another_machines_draft_is_swept_only_when_it_is_old(tmp_path):
    fresh, old, users = ".a.00000000-1-00000000.partial", ".b.00000000-1-00000000.partial", ".film.partial"
    long_ago = time.time() - 2 * output.ABANDONED_AFTER_SECONDS
    for name in (fresh, old, users):
        (tmp_path / name).touch()
    for name in (old, users):
        os.utime(tmp_path / name, (long_ago, long_ago))
    output.sweep(tmp_path)
    assert names(tmp_path) == [fresh, users]


@pytest.mark.parametrize("existed", [False, True])
def test_what_appears_at_the_target_meanwhile_is_not_replaced(tmp_path, existed):
    out = epath.Path(tmp_path, "out")
    if existed:
        out.mkdir()
    with pytest.raises(UserError, match="meanwhile"), whole_folder(out, "manifest") as draft:
        (draft / "manifest").write_text("ours")
        out.mkdir(exist_ok=True)
        (out / "manifest").write_text("theirs")
    assert names(tmp_path) == ["out", "out/manifest"]
    assert (out / "manifest").read_text() == "theirs"


def test_an_empty_folder_is_filled_in_place_since_it_may_be_a_mount_point(tmp_path):
    before = tmp_path.stat().st_ino
    write_folder(tmp_path)
    assert (tmp_path.stat().st_ino, names(tmp_path)) == (before, ["manifest"])


def test_a_full_disk_names_the_output_and_leaves_nothing(tmp_path):
    out = epath.Path(tmp_path, "书" * 80)
    with pytest.raises(UserError, match="书: cannot be written"), whole_folder(out, "manifest") as draft:
        (draft / "a").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert names(tmp_path) == []
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
