import json
import subprocess
import sys
import threading

import numpy as np
import pytest

from tests.commands import ROOT, environment, here, succeeds
from tests.input_pipeline.flaky_store import flaky
from tests.input_pipeline.object_stores import emulated_gcs, emulated_s3
from tests.input_pipeline.texts import ESSAYS, write_texts
from tests.runs import flags, losses, stored

pytestmark = pytest.mark.slow

READ_BACK = """
import json, sys
import numpy as np
from pangu_jax.storage.model_folder import open_model, write_model
from pangu_jax.storage.run_folder import RunFolder

run, model = RunFolder(sys.argv[1] + "/run"), open_model(sys.argv[1] + "/run")
write_model(sys.argv[1] + "/model", model.config, model.weights.items(), tokenizer=None, end_id=9, pad_id=6)
print(json.dumps({
    "losses": [json.loads(line)["loss"] for line in run.metrics.read_text().splitlines()],
    "steps": run.checkpoints.steps(),
    "event_files": len(list(run.tensorboard.iterdir())),
    "table": np.asarray(open_model(sys.argv[1] + "/model").weights["word_embedding"]).tolist(),
}))
"""
TRAIN_ROW_BY_ROW = """
import sys
from input_pipeline.dataset import prepared
from pangu_jax import cli
prepared.FETCHED_WHOLE_BYTES = 0  # as with a data set of real size
sys.stderr = sys.stdout
cli.main(sys.argv[1:])
"""
UPLOAD = """
import sys
from input_pipeline.io.object_store import client_for
client_for(sys.argv[2]).put(sys.argv[1], sys.argv[2], recursive=True)
"""
LOSE_THE_VALUES = """
import sys
from input_pipeline.io.object_store import client_for
client_for(sys.argv[1]).rm(client_for(sys.argv[1]).find(sys.argv[1] + "/process_0/d"))
"""


def for_tensorstore(env):
    """It has variables of its own, which send it to the emulator and to no metadata server."""
    if endpoint := env.get("STORAGE_EMULATOR_HOST"):
        own = {"TENSORSTORE_GCS_HTTP_URL": endpoint, "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy"}
        return env | own | {"GCE_METADATA_ROOT": endpoint.removeprefix("http://")}
    return env


def python(program, *args, env):
    command = [sys.executable, "-c", program, *map(str, args)]
    env = environment(**for_tensorstore(env))
    result = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("emulated", [emulated_s3, emulated_gcs])
def test_a_run_trains_resumes_and_opens_on_an_object_store(emulated, unbroken):
    with emulated() as sound, flaky(sound, latency=0, failure_rate=0) as ((url, env), faults):
        env = for_tensorstore(env)
        command = flags(f"{url}/run", train__checkpoint_every=100, train__keep_checkpoints=1)
        succeeds(*command, "--stop_at=7", env=env)
        saving = [path for _, path in faults.requests if "process_0" in path]
        assert 0 < len(saving) < 15, saving  # for some 90 tensors
        assert "resuming from step 7" in succeeds(*command, env=env).stderr
        found = json.loads(python(READ_BACK, url, env=env))
    assert (found["losses"], found["steps"], found["event_files"]) == (losses(unbroken), [15], 2)
    np.testing.assert_array_equal(found["table"], stored(unbroken)["weights.word_embedding"])


@pytest.mark.parametrize("emulated, outage_seconds", [(emulated_s3, 60), (emulated_gcs, 5)])
def test_a_run_outlasts_a_slow_and_failing_store_an_outage_and_damage(tmp_path, emulated, outage_seconds):
    """Each request takes 50 ms and one in ten fails. From the middle of a save, all do for a while."""
    texts = write_texts(tmp_path / "texts.jsonl", [essay[:150] for essay in ESSAYS[:40]])
    here("prepare", f"--input={texts}", "--vocab_size=400", f"--out={tmp_path / 'data'}")
    here(*flags(tmp_path / "whole", data__sources=tmp_path / "data"))
    with emulated() as sound, flaky(sound) as ((url, env), faults):
        python(UPLOAD, tmp_path / "data", f"{url}/data", env=sound.env)
        recovery, next_fault = (
            threading.Timer(outage_seconds, setattr, [faults, "failure_rate", 0.1]),
            faults.next_fault,
        )
        once = threading.Lock()

        def begin_outage(method, path):
            if "checkpoints/5/process_0/d" in path.replace("%2F", "/") and once.acquire(blocking=False):
                faults.failure_rate = 1
                recovery.start()
            return next_fault(method, path)

        faults.next_fault = begin_outage
        command = flags(f"{url}/run", data__sources=f"{url}/data")
        first = python(TRAIN_ROW_BY_ROW, *command, "--stop_at=10", env=env)
        assert recovery.finished.is_set() and "damaged" not in first and "trying again" not in first, first
        python(LOSE_THE_VALUES, f"{url}/run/checkpoints/10", env=sound.env)
        second = python(TRAIN_ROW_BY_ROW, *command, env=env)
        assert "resuming from step 5" in second and "set_aside/1" in second, second
        found = json.loads(python(READ_BACK, url, env=sound.env))
    assert found["losses"] == losses(tmp_path / "whole") and found["steps"][-2:] == [10, 15]
    np.testing.assert_array_equal(found["table"], stored(tmp_path / "whole")["weights.word_embedding"])
