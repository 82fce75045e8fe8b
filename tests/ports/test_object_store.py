import os
import subprocess
import sys

import pytest

from pangu_jax.storage.model_folder import open_model
from tests import commands
from tests.ascend_bridge.runs import assert_identical
from tests.input_pipeline.object_stores import emulated_gcs, emulated_s3
from tests.models import SMALL
from tests.ports.checkpoints import random_model


@pytest.mark.slow
def test_an_export_goes_to_an_object_store_and_comes_back(tmp_path):
    model = random_model(tmp_path / "model", SMALL)
    with emulated_s3() as store:
        export = "export", "--to=hf", f"--model={tmp_path / 'model'}", f"--out={store.url}/hf"
        commands.succeeds(*export, env=store.env)
        commands.succeeds(
            "import", "--from=hf", f"--source={store.url}/hf", f"--out={tmp_path / 'back'}", env=store.env
        )
    assert_identical(open_model(tmp_path / "back").weights, model.weights)


COUNT_BYTES = """
import sys, gcsfs.core, s3fs.core
from pangu_jax.storage.model_folder import open_model, write_model

model, url, fetched = open_model(sys.argv[1]), sys.argv[2], []
write_model(url, model.config, model.weights.items(), tokenizer=None, end_id=9, pad_id=6)

def counted(fetch):
    def fetch_range(*span):
        fetched.append(len(data := fetch(*span)))
        return data
    return fetch_range

for file in (s3fs.core.S3File, gcsfs.core.GCSFile):
    file._fetch_range = counted(file._fetch_range)
assert all((x.read() == model.weights[name].read()).all() for name, x in open_model(url).weights.items())
print(sum(fetched))
"""


@pytest.mark.slow
@pytest.mark.parametrize("emulated", [emulated_s3, emulated_gcs])
def test_a_stored_models_bytes_are_fetched_once(tmp_path, emulated):
    """The clients would read tens of megabytes ahead of each tensor, however small."""
    random_model(tmp_path / "model", SMALL)
    size = sum(file.stat().st_size for file in (tmp_path / "model").iterdir())
    with emulated() as store:
        command = sys.executable, "-c", COUNT_BYTES, tmp_path / "model", f"{store.url}/model"
        fetched = int(subprocess.check_output(command, cwd=commands.ROOT, env=os.environ | store.env))
    assert 0.99 * size < fetched <= size
