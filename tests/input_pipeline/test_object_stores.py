import json
import subprocess
import sys

import pytest

from tests.commands import ROOT, environment, refused, succeeds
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
