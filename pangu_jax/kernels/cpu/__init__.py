"""Numba kernels for training and decoding on a CPU, and their runtime. This file loads no Numba."""

import hashlib
from importlib.metadata import version
from pathlib import Path

# Compiled kernels depend on these files, and on jaxlib's struct layouts.
_sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
BUILD_ID = hashlib.sha256(_sources + version("jaxlib").encode()).hexdigest()[:8]
