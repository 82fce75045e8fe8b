"""Whether the CPU kernels give XLA's results with the installed versions, on this processor.

The comparison runs once, in a process of its own, since a kernel that is wrong may crash. This file loads no
Numba.
"""

import hashlib
import logging
import os
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from signal import SIGINT, SIGTERM, strsignal

from llvmlite import binding

from input_pipeline.io.errors import UserError
from input_pipeline.io.output import write_whole
from input_pipeline.io.storage import cache_folder, make_folder
from pangu_jax.kernels.cpu import BUILD_ID

PARTS = ("training", "float32", "compressed")  # the last two are decoding's kernels, by the kind of weights
PROGRAM = "pangu_jax.kernels.cpu.comparisons"
PACKAGES = ("jax", "jaxlib", "numba", "llvmlite", "numpy")
TIMEOUT_SECONDS = 1200
STOPPED = (-SIGINT, -SIGTERM, -9)  # from outside, which says nothing about the kernels

logger = logging.getLogger(__name__)


@cache
def failure(*parts: str) -> str | None:
    """Why the kernels must not be used, or None. Each of the `PARTS` takes seconds to compile."""
    parts, versions = parts or PARTS, ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    identity = BUILD_ID, parts, versions, sys.version, settings, binding.get_host_cpu_features().flatten()
    record = cache_folder() / "self-test" / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    try:
        problem = record.read_text()
    except OSError:
        logger.info("testing the CPU kernels, once for these versions of JAX and Numba")
        problem, is_final = _compare(parts)
        with suppress(OSError, UserError):  # without a cache, the test runs each time
            if is_final:
                make_folder(record.parent)
                write_whole(record, problem.encode())
    advice = f"delete {record} to test again"
    return f"the CPU kernels fail their self-test with {versions}: {problem}; {advice}" if problem else None


def _compare(parts: tuple[str, ...]) -> tuple[str, bool]:
    """What went wrong, if anything, and whether it would again."""
    env = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_X64": "0",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-P", "-m", PROGRAM, *parts]
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error), False
    if done.returncode < 0:
        return f"it ended with {strsignal(-done.returncode)}", done.returncode not in STOPPED
    raised = re.findall(r"^[\w.]+(?:Error|Exception)\b.*", done.stderr, re.MULTILINE) or ["it failed"]
    return raised[-1] if done.returncode else "", True
