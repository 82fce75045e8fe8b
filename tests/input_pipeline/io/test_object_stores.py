import itertools
import json
import subprocess
import sys

import pytest
from etils import epath

from input_pipeline.dataset.prepare import prepare
from input_pipeline.readers.text_files import find_text_files
from tests.commands import ROOT, environment, refused, succeeds
from tests.input_pipeline.flaky_store import flaky
from tests.input_pipeline.object_stores import emulated_gcs, emulated_s3
from tests.input_pipeline.texts import made_up, write_texts

UPLOAD = """
import gzip, pathlib, sys
from etils import epath
for file in pathlib.Path(sys.argv[1]).iterdir():
    epath.Path(sys.argv[2], "书", file.name + ".gz").write_bytes(gzip.compress(file.read_bytes(), 0))
"""
READ = """
import json, sys
from input_pipeline.dataset.training_data import open_training_data
data = open_training_data("ready", root=sys.argv[1], validation=None, tokenizer=None, vocab_size=0)
rows = [data.rows(0, 7, 16, 64), data.validation_rows(64, 4)]
print(json.dumps([data.fingerprint, [[array.tolist() for array in batch] for batch in rows]]))
"""


def python(script, *arguments, env):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, env=environment(**env), stdout=subprocess.PIPE, check=True
    ).stdout


@pytest.mark.slow
@pytest.mark.parametrize("emulated", [emulated_s3, emulated_gcs])
def test_two_machines_prepare_in_a_store_what_one_prepares_on_disk(tmp_path, sample_tokenizer, emulated):
    for seed in range(2):
        write_texts(tmp_path / "text" / f"{seed}.jsonl", made_up(5000, seed))
    (tmp_path / "model").write_bytes(sample_tokenizer.model_bytes)
    tokenizer = f"--tokenizer={tmp_path}/model"
    succeeds("prepare", f"--input={tmp_path}/text", f"--out={tmp_path}/ready", tokenizer)

    with emulated() as (url, env):
        python(UPLOAD, tmp_path / "text", f"{url}/text", env=env)
        command = ("prepare", f"--input={url}/text", tokenizer)
        assert "Part 1/2 is done" in succeeds(*command, f"--out={url}/ready", "--part=1/2", env=env).stderr
        assert "10,000 documents" in succeeds(*command, f"--out={url}/ready", "--part=0/2", env=env).stdout
        assert json.loads(python(READ, url, env=env)) == json.loads(python(READ, tmp_path, env={}))

        assert "did not write" in refused(*command, f"--out={url}/text", env=env)
        assert f"{url}-absent/ready" in refused(*command, f"--out={url}-absent/ready", env=env)


ROUND_TRIP = """
import sys
from input_pipeline.io import object_store
from input_pipeline.io.files import as_path
from input_pipeline.io.output import send_ahead, whole_folder
from input_pipeline.io.storage import read_range, sizes_in
from input_pipeline.readers.documents import read_documents
object_store.FIRST_DELAY_SECONDS = object_store.MAX_DELAY_SECONDS = 0.001
out, text = as_path(sys.argv[1]) / "out", "字" * 5000
with whole_folder(out, "manifest") as draft:
    (draft / "a.txt").write_text(text)
    send_ahead(draft)
    assert not list(draft.iterdir())
    (draft / "manifest").write_text("{}")
assert sizes_in(out) == {"a.txt": 15000, "manifest": 2}
assert (out / "manifest").read_bytes() == b"{}" and not (out / "absent").exists()
assert read_range(str(out / "a.txt"), 3, 9).decode() == "字字"
assert [document.text for document in read_documents(out / "a.txt")] == [text]
"""


@pytest.mark.slow
@pytest.mark.parametrize("emulated", [emulated_s3, emulated_gcs])
def test_reads_and_writes_outlast_long_runs_of_failures(emulated):
    with emulated() as store, flaky(store, latency=0, failure_rate=0.8) as ((url, env), faults):
        python(ROUND_TRIP, url, env=env)
    tries = [len(list(same)) for _, same in itertools.groupby(faults.requests)]
    assert max(tries) > 6  # more than either client makes by itself


OUTAGE = """
import sys
from input_pipeline.io import object_store
from input_pipeline.io.errors import StorageError
from input_pipeline.io.files import as_path
from input_pipeline.readers.documents import read_documents
object_store.RETRY_SECONDS = 0.2
try:
    list(read_documents(f"{sys.argv[1]}/a.txt", on_bad=print))
except StorageError as error:
    print("not damage:", error)
object_store.RETRY_SECONDS, object_store.OUTAGE_SECONDS = 10**6, 0.1
with object_store.abandoning_when(lambda: True):
    try:
        as_path(f"{sys.argv[1]}/a/b").is_dir()
    except StorageError:
        print("abandoned")
"""


@pytest.mark.slow
@pytest.mark.parametrize("emulated", [emulated_s3, emulated_gcs])
def test_an_outage_that_does_not_end_is_neither_damage_nor_absence(emulated):
    with emulated() as store, flaky(store, latency=0, failure_rate=1) as ((url, env), _):
        first, second = python(OUTAGE, url, env=env).decode().splitlines()
    assert first.startswith(f"not damage: {url}/a.txt") and "has been failing" in first
    assert second == "abandoned"


@pytest.mark.slow
def test_an_installed_tensorflow_is_not_used_for_paths(tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow was loaded')")
    script = f"""
import sys; sys.path.append({str(tmp_path)!r})
from input_pipeline.io.files import as_path
assert as_path(".").exists() and not as_path(sys.argv[1] + "/absent").exists()
"""
    with emulated_s3() as (url, env):
        python(script, url, env=env)


HOST = """
import pathlib, sys
from input_pipeline.dataset import prepared
from input_pipeline.dataset.training_data import open_training_data
from input_pipeline.io.shared_reads import following, publishing
url, log, role = sys.argv[1], pathlib.Path(sys.argv[2]), sys.argv[3]
if role == "upload":
    from input_pipeline.io.object_store import client_for
    sys.exit(client_for(url).put(str(log / "ready"), f"{url}/ready", recursive=True) and None)
put, get = (lambda n, entry: (log / str(n)).write_bytes(entry)), (lambda n: (log / str(n)).read_bytes())
with publishing(put) if role == "first" else following(get):
    data = open_training_data(f"{url}/ready", root=None, validation=None, tokenizer=None, vocab_size=0)
    data.validation_rows(64, 64)
if role == "first":
    list(data.read_ahead(0, range(1, 20), 8, 64))
"""


@pytest.mark.slow
def test_a_small_source_is_one_request_and_other_hosts_fetch_only_two_files(tmp_path, sample_tokenizer):
    text = write_texts(tmp_path / "a.jsonl", made_up(500))
    prepare(find_text_files([str(text)]), epath.Path(tmp_path, "ready"), sample_tokenizer)
    with emulated_s3() as store, flaky(store, latency=0, failure_rate=0) as ((url, env), faults):
        python(HOST, url, tmp_path, "upload", env=env)
        faults.requests.clear()
        python(HOST, url, tmp_path, "first", env=env)
        assert sum(path.endswith(".tokens") for _, path in faults.requests) == 1
        faults.requests.clear()
        python(HOST, url, tmp_path, "other", env=env)
    assert len(faults.requests) <= 6  # for the manifest and the tokenizer
    assert not [path for _, path in faults.requests if "shards" in path or "by-hash" in path]
