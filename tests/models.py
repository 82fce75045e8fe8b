"""Small models, batches and meshes that many tests share."""

from dataclasses import replace

import jax
import numpy as np

from input_pipeline.dataset.rows import pack
from pangu_jax.config import Config, ModelConfig
from pangu_jax.config.overrides import override
from pangu_jax.kernels.choice import Target
from pangu_jax.model.weights import stored_names
from pangu_jax.storage.placing import place_weights
from pangu_jax.training.saved_state import to_tensors
from pangu_jax.training.step import Trainer
from partitioning.mesh import build_mesh
from partitioning.plan import Plan
from partitioning.stacks import copy_to_host

END_ID, PAD_ID = 9, 6
SMALL = ModelConfig(
    num_layers=4, hidden_size=32, ffn_size=64, num_heads=4, seq_len=16, vocab_size=101, dropout=0.0
)


def small_config(**values):
    """Names are dotted fields, written with two underscores."""
    values = {"train__batch_size": 8, "train__dtype": "float32"} | values
    return override(Config(model=SMALL), {name.replace("__", "."): value for name, value in values.items()})


def packed_rows(model, batch_size, seed=0):
    """Rows of several documents each, some of them cut short and padded."""
    rng = np.random.default_rng(seed)
    tokens = rng.integers(10, model.vocab_size, (batch_size, model.seq_len + 1))
    tokens[rng.random(tokens.shape) < 3 / model.seq_len] = END_ID
    windows = [row[: rng.integers(4, len(row))] if n % 3 == 1 else row for n, row in enumerate(tokens)]
    return pack(windows, model.seq_len, end_id=END_ID, pad_id=PAD_ID)


def trainer_for(config, plan=None, unrolls=False):
    plan = plan or Plan()
    trainer = Trainer(config, plan, build_mesh(plan, jax.devices()[: plan.chips]), Target("cpu", False))
    trainer.loss = replace(trainer.loss, most_unrolled_layers=64 * unrolls)  # as on an H100
    return trainer


def placed(trainer, named):
    return place_weights(trainer.placement, named.__getitem__)


def gathered(trainer, tree):
    """A weight tree as whole NumPy tensors by stored name."""
    specs, tensors = dict(jax.tree.leaves_with_path(trainer.placement.specs)), {}
    for path, x in jax.tree.leaves_with_path(tree):
        names = stored_names(path, specs[path].shape[0])
        tensors.update(zip(names, copy_to_host(trainer.placement, specs[path], x), strict=True))
    return _whole(tensors)


def first_moments(trainer, state):
    groups = ((*name.partition("."), x) for name, x in to_tensors(trainer, state).items())
    return _whole({name: x for group, _, name, x in groups if group == "first_moment"})


def _whole(tensors):
    whole = {}
    for name, blocks in tensors.items():
        whole[name] = np.full(blocks.shape, np.nan, np.float32)
        for index, values in blocks.own:
            whole[name][index] = values
    return whole


def loss_and_gradients(trainer, named, rows):
    loss, gradients = jax.jit(trainer.gradients)(placed(trainer, named), rows, 1, 1.0)
    return float(loss), gathered(trainer, gradients)


def assert_tensors_agree(actual, expected, tolerance):
    """Each within `tolerance` of its largest entry. A key bias moves all scores alike: its gradient is 0."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        if not name.endswith("key.bias"):
            assert np.abs(actual[name] - wanted).max() <= tolerance * np.abs(wanted).max(), name
