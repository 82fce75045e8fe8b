"""The spam and quality classifiers at work. Both are linear in hashed characters and pairs of characters."""

import math
from dataclasses import dataclass

import numba
import numpy as np
import safetensors.numpy
from xxhash import xxh3_64_intdigest

from input_pipeline.corpus.characters import IS_SPACE, code_points
from input_pipeline.io.errors import UserError
from input_pipeline.io.files import as_path
from input_pipeline.io.tensor_file import TensorFile

FILE_NAME = "classifiers.safetensors"
FORMAT = 1
FEATURE_BITS = 20


@dataclass(frozen=True)
class Classifier:
    weights: np.ndarray  # one for each feature
    bias: float

    def probability(self, text: str) -> float:
        """Features that training never met have no weight and, as in fastText, no part in the mean."""
        weights = self.weights.take(features(text))
        logit = float(weights.sum()) / max(1, int(np.count_nonzero(weights))) + self.bias
        return 0.5 + 0.5 * math.tanh(logit / 2)


def features(text: str) -> np.ndarray:
    """The different characters and pairs of neighbours, and last feature 0, which ends every text.

    Each counts once, so a row of dashes or a repeated slogan does not drown the rest.
    """
    return _features(code_points(text), IS_SPACE)


@numba.njit(cache=True)
def _features(points: np.ndarray, is_space: np.ndarray) -> np.ndarray:
    found = np.zeros(2 * len(points) + 1, np.int64)
    seen = np.zeros(1 << FEATURE_BITS - 3, np.uint8)
    seen[0] = 1
    count, previous = 0, 0
    for point in points:
        if is_space[point]:
            continue
        for gram in (np.uint64(point), np.uint64((previous + 1) << 21 | point)):
            feature = np.int64((gram * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - FEATURE_BITS))
            if not seen[feature >> 3] >> (feature & 7) & 1:
                seen[feature >> 3] |= 1 << (feature & 7)
                found[count] = feature
                count += 1
        previous = point
    return found[: count + 1]


def passes_pareto(text: str, quality: float, alpha: float, seed: int) -> bool:
    """GPT-3's rule, `pareto(α) > 1 − quality`. The text seeds the draw, so copies get no second chance."""
    uniform = (xxh3_64_intdigest(text.encode(), seed) + 1) / 2**64
    return uniform ** (-1 / alpha) - 1 > 1 - quality


def serialize(classifiers: dict[str, Classifier]) -> bytes:
    tensors = {"format": np.array([FORMAT])}
    for name, classifier in classifiers.items():
        tensors[f"{name}.weights"] = classifier.weights.astype(np.float32)
        tensors[f"{name}.bias"] = np.array([classifier.bias], np.float32)
    return safetensors.numpy.save(tensors)


def load(folder: str) -> dict[str, Classifier]:
    """By name: "spam", "quality", or both."""
    path = as_path(folder) / FILE_NAME
    if not path.exists():
        raise UserError(f"{folder}: there is no {FILE_NAME}; give the folder that `train-filters` wrote")
    tensors = {name: x.read() for name, x in TensorFile(path).tensors().items()}
    if "format" not in tensors:
        raise UserError(f"{path}: damaged, or not written by `train-filters`")
    version = tensors["format"][0]
    if version > FORMAT:
        raise UserError(f"{path}: format {version} is newer than this program; upgrade pangu-jax")
    return {
        name: Classifier(tensors[f"{name}.weights"], float(tensors[f"{name}.bias"][0]))
        for name in ("spam", "quality")
        if f"{name}.weights" in tensors
    }
