"""Compiles the engine's steps for one GPU that need not be here, and prints what they need of its memory.

JAX_PLATFORMS=cpu python -m benchmarks.gpu.decode_memory --chip t4 --gib 16    (needs the `cuda` extra)
"""

import argparse
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax
import ml_dtypes
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from pangu_jax import load_config
from pangu_jax.inference import loading
from pangu_jax.inference.batch import Batch, Counts
from pangu_jax.inference.decoder import cache_shape
from pangu_jax.inference.devices import spread
from pangu_jax.inference.forward import Forward
from pangu_jax.kernels.interface import DecodingKernels
from pangu_jax.kernels.xla.paged_attention import KVCache
from pangu_jax.model.weights import stored_shapes
from pangu_jax.quantization.codes import QuantizedTensor, is_transposed
from pangu_jax.quantization.rounding import GROUP
from pangu_jax.runtime import GPU_MEMORY_SHARE
from pangu_jax.storage.model_folder import StoredModel
from partitioning.absent_chips import absent_mesh
from partitioning.plan import Plan

CASES = ("13b", "int8", 16), ("2.6b", "float16", 8), ("2.6b", "bfloat16", 8)  # shape, format, streams


def hollow_model(shape: str, to: str) -> StoredModel:
    """Its tensors take no memory."""

    def tensor(name: str, size: tuple[int, ...]) -> Any:
        if len(size) == 1 or to != "int8":
            return np.broadcast_to(np.zeros((), np.float32 if len(size) == 1 else to), size)
        outputs, inputs = size[::-1] if is_transposed(name) else size
        scales = np.broadcast_to(ml_dtypes.bfloat16(0), (outputs, inputs // GROUP[8]))
        return QuantizedTensor(np.broadcast_to(np.int8(0), (outputs, inputs)), scales, is_transposed(name))

    config = load_config(shape).model
    return StoredModel(
        config, None, None, None, {name: tensor(name, size) for name, size in stored_shapes(config).items()}
    )


def report(shape: str, to: str, streams: int, chip: str, gib: float) -> None:
    stored, mesh, kernels = hollow_model(shape, to), absent_mesh(Plan(), chip), DecodingKernels()

    def abstract(size: tuple[int, ...], dtype: Any = np.int32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(size, dtype, sharding=NamedSharding(mesh, PartitionSpec()))

    def stack(read: loading.Reader, _: Any, layers: int, __: Any) -> jax.ShapeDtypeStruct:
        return abstract((layers, *read(0, 0).shape), read(0, 0).dtype)

    with (
        mock.patch.object(loading, "_stack", stack),
        mock.patch.object(jax, "device_put", lambda x, _: abstract(x.shape, x.dtype)),
    ):
        weights = loading.load_weights(stored, mesh, kernels.matrix)
    card = SimpleNamespace(memory_stats=lambda: {"bytes_limit": gib * 2**30 * GPU_MEMORY_SHARE})
    cache = cache_shape(stored, spread(stored, [card], None, streams).slots, kernels)
    for tokens in kernels.buckets[0], kernels.buckets[-1]:
        keys = streams * stored.config.seq_len + kernels.buckets[-1]
        batch = Batch(*[abstract((tokens,))] * 4, *[abstract((keys,))] * 2)
        arguments = (
            weights,
            KVCache(*[abstract(cache.shape, cache.dtype)] * 2),
            batch,
            Counts(*[abstract(())] * 3),
        )
        step = jax.jit(Forward(stored.config, kernels, mesh), donate_argnums=1)
        used = step.lower(*arguments).compile().memory_analysis()
        total = (
            used.argument_size_in_bytes
            + used.output_size_in_bytes
            - used.alias_size_in_bytes
            + used.temp_size_in_bytes
        )
        print(
            f"{shape} {to} on {chip}, {streams} streams, a cache of {cache.shape[2]:,} tokens, "
            f"{tokens} tokens a step: "
            f"{total / 2**30:.2f} GiB, of which {used.temp_size_in_bytes / 2**30:.2f} are temporary",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chip", default="t4")
    parser.add_argument("--gib", type=float, default=16, help="the card's memory")
    args = parser.parse_args()
    for case in CASES:
        report(*case, args.chip, args.gib)
