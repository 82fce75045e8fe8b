"""The first weights of a fresh run. Each rank draws only its own rows, and gets the same under any plan."""

import math
import zlib

import numpy as np

from .layout import Shape
from .plan import RunPlan
from .shape import ONTO_RESIDUAL


def initial_shard(plan: RunPlan, name: str, shape: Shape, region: tuple[slice, ...]) -> np.ndarray:
    if len(shape) == 1:
        return np.full(shape, name.endswith(".scale"), np.float32)[region]
    std = plan.recipe.init_std
    if any(linear in name for linear in ONTO_RESIDUAL):
        std /= math.sqrt(2 * plan.model.num_layers)
    rows, columns = region
    shard = np.empty((rows.stop - rows.start, columns.stop - columns.start), np.float32)
    for row, values in enumerate(shard, rows.start):
        random = np.random.default_rng((plan.recipe.seed, zlib.crc32(name.encode()), row))
        values[:] = random.standard_normal(shape[1], np.float32)[columns] * std
    return shard
