"""Models of the published shapes with random weights, for the decoding benchmarks."""

from functools import cache

import numpy as np

from input_pipeline.tokenizer.tokenizer import Tokenizer
from pangu_jax import load_config
from pangu_jax.model.weights import stored_shapes
from pangu_jax.quantization.codes import join_scales
from pangu_jax.quantization.rounding import compress_tensors
from pangu_jax.storage.model_folder import StoredModel


def random_tensors(shape: str, to: str) -> dict[str, np.ndarray]:
    """As a folder holds them. Layers have equal values, but each gets its own memory when it is loaded."""

    @cache
    def make(last_name: str, size: tuple[int, ...]) -> list[tuple[str, np.ndarray]]:
        values = np.random.default_rng(0).standard_normal(size, np.float32) * 0.02 + (last_name == "scale")
        named = [(f".{last_name}", values)]
        return named if to == "float32" else list(compress_tensors(named, to))

    return {
        name + suffix.removeprefix("." + name.split(".")[-1]): values
        for name, size in stored_shapes(load_config(shape).model).items()
        for suffix, values in make(name.split(".")[-1], size)
    }


def random_model(shape: str, to: str, tokenizer: Tokenizer | None = None) -> StoredModel:
    return StoredModel(
        load_config(shape).model, tokenizer, None, None, join_scales(random_tensors(shape, to))
    )
