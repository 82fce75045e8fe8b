"""Rounds float32 weights to a narrower type, or to the codes of `codes.py`."""

import logging
import math
from collections.abc import Iterable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from input_pipeline.io.errors import UserError
from pangu_jax.quantization.codes import SCALES, is_transposed

FORMATS = ("float16", "bfloat16", "int8", "int4")
GROUP = {8: 128, 4: 32}  # inputs that share a scale, by bits
INT4_PEAK_CODES = (-7.0, -7.4, -7.7, -8.0, -8.3, -8.6, -9.0)  # where a group's largest weight may land
CHUNK = 2**18  # weights that are quantised at once, which keeps the work in the processor's cache

logger = logging.getLogger(__name__)


def compress_tensors(weights: Iterable[tuple[str, Any]], to: str) -> Iterator[tuple[str, np.ndarray]]:
    """Biases and norms stay in float32: they are few, and every token meets all of them."""
    if to not in FORMATS:
        raise UserError(f"cannot compress to {to}; choose one of {', '.join(FORMATS)}")
    for name, tensor in weights:
        values = np.asarray(tensor).astype(np.float32, copy=False)
        peak = max(values.max(), -values.min())
        if not np.isfinite(peak):
            raise UserError(f"{name} holds numbers that are not finite, so the model cannot be compressed")
        if values.ndim == 1:
            yield name, values
        elif to.startswith("int"):
            values_OI = values.T if is_transposed(name) else values
            chunks = np.array_split(values_OI, min(-(-values.size // CHUNK), len(values_OI)))
            codes, scales = zip(*(quantize(chunk, int(to[3:])) for chunk in chunks), strict=True)
            yield from ((name, np.concatenate(codes)), (name + SCALES, np.concatenate(scales)))
        elif peak > float(ml_dtypes.finfo(to).max):
            logger.warning("%s reaches %g, past the range of %s, and stays in float32", name, peak, to)
            yield name, values
        else:
            yield name, values.astype(to)


def quantize(weights_OI: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    outputs, inputs = weights_OI.shape
    bits = 8 if inputs % 2 else bits
    groups = weights_OI.astype(np.float32).reshape(-1, math.gcd(inputs, GROUP[bits]))
    # There is one more code below zero than above, so a scale's sign turns the largest weight that way.
    peaks = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1)
    shares = groups / np.where(peaks == 0, 1, peaks)
    scales = (peaks * (_best_steps(shares) if bits == 4 else -1 / 128)).astype(ml_dtypes.bfloat16)
    codes = _round(groups / np.where(scales == 0, 1, scales.astype(np.float32)), bits)
    codes = codes.astype(np.int8).reshape(outputs, inputs)
    if bits == 4:
        halves = (codes + 8).view(np.uint8)
        codes = halves[:, ::2] | halves[:, 1::2] << 4
    return codes, scales.reshape(outputs, -1)


def _round(x: np.ndarray, bits: int) -> np.ndarray:
    return np.clip(np.rint(x), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _best_steps(shares: np.ndarray) -> np.ndarray:
    """Tries several roundings of each group, each with the step that fits it best by least squares."""
    steps, explained = np.zeros((2, len(shares)), np.float32)
    for peak_code in INT4_PEAK_CODES:
        codes = _round(shares * peak_code, 4)
        overlap = np.einsum("gi,gi->g", codes, shares)
        step = overlap / np.maximum(np.einsum("gi,gi->g", codes, codes), 1)
        steps, explained = (
            np.where(step * overlap > explained, step, steps),
            np.maximum(step * overlap, explained),
        )
    return steps[:, None]
