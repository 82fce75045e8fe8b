"""What matters of Colab's Python environment, rebuilt from the list that Google publishes."""

import json
import re
import shutil
import subprocess
import venv
from contextlib import contextmanager

# What the project needs or could clash with, and what runs a notebook.
RELEVANT = re.compile(
    r"(jax.*|flax|optax|orbax.*|tensorflow(-datasets|-metadata)?|tensorboard|tensorstore|grain|array_record"
    r"|numba|numpy|scipy|pandas|pyarrow|etils|fsspec|gcsfs|safetensors|sentencepiece|jieba|chardet|nltk|orjson"
    r"|xxhash|zstandard|filelock|tqdm|google-crc32c|nvidia-(cu|nccl|nvjitlink|nvshmem).*-cu12|matplotlib"
    r"|ipykernel|ipython|pip|setuptools)=="
)
DRIVE = "def mount(folder): pass\ndef flush_and_unmount(): pass\n"
PLUGIN_LOADS = """
from importlib.metadata import version
import jax, jax_plugins.xla_cuda12 as plugin
from pangu_jax import load_config
from pangu_jax.planning import plan_for_hardware
from pangu_jax.training.compile_only import compile_step

versions = {name: version(name) for name in ("jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda12-pjrt")}
print(versions)
assert len(set(versions.values())) == 1
jax.devices()
assert plugin.cuda_plugin_extension
config = load_config("350m")
for chip in "t4", "v100":
    print(chip, compile_step(config, plan_for_hardware(config, chip, 1), chip).memory_gib, "GiB")
"""


@contextmanager
def rebuilt(published, folder):
    """Yields its Python, which is also the Jupyter kernel under `folder`/share/jupyter."""
    pins = [line for line in published.read_text().splitlines() if re.fullmatch(r"[\w.-]+==[^+]+", line)]
    venv.create(folder, with_pip=True)
    try:
        python, constraints = folder / "bin/python", folder / "pins.txt"
        constraints.write_text("\n".join(pins))
        install = [python, "-m", "pip", "install", "--quiet", "--no-compile", f"--constraint={constraints}"]
        subprocess.run([*install, *filter(RELEVANT.match, pins)], check=True)
        (package := next(folder.glob("lib/*/site-packages")) / "google/colab").mkdir(parents=True)
        (package / "drive.py").write_text(DRIVE)
        kernel = {"argv": [str(python), "-m", "ipykernel", "-f", "{connection_file}"], "language": "python"}
        (folder / "share/jupyter/kernels/python3/kernel.json").write_text(json.dumps(kernel))
        yield python
    finally:
        shutil.rmtree(folder)


def check_cuda_plugin(python):
    """It agrees with JAX, loads, and compiles the notebook's step for the cards that need CUDA 12."""
    subprocess.run([python, "-I", "-c", PLUGIN_LOADS], check=True)
