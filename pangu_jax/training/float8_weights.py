"""With `train.dtype=float8`, the layers' kernels are rounded once a step, before they are gathered.

Their scales travel with the shared weights, as one frozen table for each kernel.
"""

from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from pangu_jax.kernels.xla.float8 import E4M3, Float8, quantized, scale_of
from pangu_jax.model.weights import Weights
from partitioning.rules import WeightSpec

SCALES = "float8_scales"


def with_scale_specs(specs: Weights, trainable: Weights) -> tuple[Weights, Weights]:
    tables = {
        name: WeightSpec(spec.shape[:1], ("position",)) for name, spec in _kernels(specs["layers"]).items()
    }
    return _with_scales(specs, tables), _with_scales(trainable, dict.fromkeys(tables))


def in_float8(weights: Weights, layer_order: list[int]) -> Weights:
    kernels = {
        name: quantized(x, E4M3, scale_of(x, E4M3, (1, 2))) for name, x in _kernels(weights["layers"]).items()
    }
    layers = _replaced(weights["layers"], {name: x.values for name, x in kernels.items()})
    return _with_scales(
        weights | {"layers": layers},
        {name: x.scale.ravel()[np.argsort(layer_order)] for name, x in kernels.items()},
    )


def with_scales(shared: Weights, own: Weights, index: Array) -> Weights:
    """One layer's weights, with each kernel as a `Float8` if the step has rounded it."""
    tables = shared.get(SCALES, {})
    return _replaced(
        own, {name: Float8(x, tables[name][index]) for name, x in _kernels(own).items() if tables}
    )


def without_scales(gradients: Weights) -> Weights:
    return gradients | {"shared": {name: x for name, x in gradients["shared"].items() if name != SCALES}}


def _kernels(layers: Weights) -> dict[str, Any]:
    return {name: x for name, x in flatten_dict(layers, sep=".").items() if name.endswith(".kernel")}


def _replaced(layers: Weights, kernels: dict[str, Any]) -> Weights:
    return unflatten_dict(flatten_dict(layers, sep=".") | kernels, sep=".")


def _with_scales(tree: Weights, tables: dict[str, Any]) -> Weights:
    return tree | {"shared": tree["shared"] | {SCALES: tables}}
