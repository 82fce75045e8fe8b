"""Matrices as small whole numbers, with a scale for each group of weights.

A matrix is stored with one row for each output (for an embedding: each token or position). `NAME` holds
the codes [O, I] and `NAME.scales` the bfloat16 scales [O, G]; a weight is its code times its group's scale.
int8 codes are signed bytes. int4 codes are unsigned bytes [O, I / 2] that hold two inputs, the earlier in
the low half, each as its code plus 8.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

SCALES = ".scales"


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
