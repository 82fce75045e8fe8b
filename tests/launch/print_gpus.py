"""Joins the others as `train` does, and prints the GPUs that JAX would open, as NODE/NUMBER."""

import os
import sys

import jax

from input_pipeline.io.errors import UserError
from partitioning.cluster import claim_gpus, connect
from partitioning.launchers import find_launch

try:
    connect(find_launch(os.environ))
    claim_gpus()
except UserError as error:
    sys.exit(f"error: {error}")
visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")
for ordinal in jax.config.values["jax_cuda_visible_devices"].split(","):
    os.write(1, f"{os.environ.get('SLURMD_NODENAME', 'node1')}/{visible[int(ordinal)]}\n".encode())
