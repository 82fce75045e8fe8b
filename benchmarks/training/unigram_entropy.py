"""A run's last validation loss beside the unigram entropy of the same tokens.

    python -m benchmarks.training.unigram_entropy RUN

The entropy is that of the validation tokens' own frequencies: no model that ignores context can beat it.
"""

import json
import sys

import numpy as np

from pangu_jax.storage.run_folder import RunFolder
from pangu_jax.training.recipe import open_data

run = RunFolder(sys.argv[1])
record = run.read()
config = record.config
rows = open_data(config, record.tokenizer, True).validation_rows(config.model.seq_len, config.train.eval_rows)
_, counts = np.unique(rows.targets[rows.weights > 0], return_counts=True)
entropy = -(counts * np.log(counts / counts.sum())).sum() / counts.sum()
lines = map(json.loads, run.metrics.read_text().splitlines())
*_, last = (line for line in lines if "validation_loss" in line)
print(
    f"step {last['step']}: validation loss {last['validation_loss']:.3f}, unigram entropy {entropy:.3f} "
    f"over {counts.sum():,} tokens, {entropy - last['validation_loss']:.3f} nats apart"
)
