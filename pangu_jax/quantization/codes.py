"""Matrices as small whole numbers, with a scale for each group of weights.

A matrix is stored with one row for each output (for an embedding: each token or position). `NAME` holds
the codes [O, I] and `NAME.scales` the bfloat16 scales [O, G]; a weight is its code times its group's scale.
int8 codes are signed bytes. int4 codes are unsigned bytes [O, I / 2] that hold two inputs, the earlier in
the low half, each as its code plus 8.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

SCALES = ".scales"
GROUP = {8: 128, 4: 32}  # inputs that share a scale, by bits
INT4_PEAK_CODES = (-7.0, -7.4, -7.7, -8.0, -8.3, -8.6, -9.0)  # where a group's largest weight may land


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


def dequantize(codes: Any, scales: Any) -> Any:
    """Float32 weights [..., I], from NumPy or JAX arrays."""
    if codes.dtype == np.uint8:
        codes = (codes[..., None] >> np.array([0, 4], np.uint8) & 15).astype(np.int8) - 8
    groups = codes.reshape(*scales.shape, -1).astype(np.float32)
    return (groups * scales[..., None].astype(np.float32)).reshape(*scales.shape[:-1], -1)


def is_transposed(name: str) -> bool:
    """Kernels are [I, O] everywhere else."""
    return name.endswith(".kernel")


@dataclass(frozen=True)
class QuantizedTensor:
    """Reads as the float32 tensor that it stands for."""

    codes: Any
    scales: Any
    transposed: bool
    dtype = np.dtype(np.float32)

    @property
    def inputs_per_byte(self) -> int:
        return 2 if self.codes.dtype == np.uint8 else 1

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.codes.shape[0], self.codes.shape[1] * self.inputs_per_byte
        return shape[::-1] if self.transposed else shape

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        index = (*index, slice(None), slice(None))[:2]
        outputs, inputs = index[::-1] if self.transposed else index
        weights_OI = dequantize(self.codes[outputs,], self.scales[outputs,])[:, inputs]
        return weights_OI.T if self.transposed else weights_OI

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[()], dtype, copy=copy)


def join_scales(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """A folder's tensors under the checkpoint's names, whether they are quantised or not."""
    return {
        name: QuantizedTensor(x, tensors[name + SCALES], is_transposed(name))
        if name + SCALES in tensors
        else x
        for name, x in tensors.items()
        if not name.endswith(SCALES)
    }
