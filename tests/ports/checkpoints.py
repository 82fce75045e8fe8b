"""Files and logits for the tests of the ports."""

from importlib.util import find_spec

import jax
import numpy as np
import pytest

from pangu_jax.model.network import Layout, PanGu
from pangu_jax.model.weights import flax_variables
from pangu_jax.storage.model_folder import open_model, write_model
from tests import reference

needs_torch = [
    pytest.mark.torch,
    pytest.mark.skipif(not find_spec("transformers"), reason="needs the torch extra"),
]


def random_model(folder, config, tokenizer=None, dtype=np.float32):
    weights = {name: x.astype(dtype) for name, x in reference.random_weights(config).items()}
    end_id, pad_id = (tokenizer.end_id, tokenizer.pad_id) if tokenizer else (9, 6)
    write_model(folder, config, weights.items(), tokenizer=tokenizer, end_id=end_id, pad_id=pad_id)
    return open_model(folder)


def jax_logits(model, ids, positions=None):
    positions = np.broadcast_to(np.arange(ids.shape[1]), ids.shape) if positions is None else positions
    layout = Layout(positions, np.cumsum(positions == 0, axis=1))
    return np.asarray(jax.jit(PanGu(model.config).apply)(flax_variables(model.weights), ids, layout))


def ckpt_bytes(tensors):
    """A MindSpore `.ckpt` of float tensors."""

    def varint(number):
        return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)

    def field(number, content):
        return varint(8 * number + 2) + varint(len(content)) + content

    def tensor(x):
        dims = b"".join(b"\x08" + varint(size) for size in x.shape)
        return dims + field(2, x.dtype.name.title().encode()) + field(3, x.tobytes())

    return b"".join(field(1, field(1, name.encode()) + field(2, tensor(x))) for name, x in tensors.items())
