"""A smaller copy of a model, written one tensor at a time."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from tqdm import tqdm

from input_pipeline.io.errors import UserError
from input_pipeline.readers.decoding import PathLike
from pangu_jax.inference.request import Score
from pangu_jax.quantization.codes import SCALES, is_transposed, quantize
from pangu_jax.storage.model_folder import StoredModel, write_model

FORMATS = ("float16", "bfloat16", "int8", "int4")
CHUNK = 2**18  # weights that are quantised at once, which keeps the work in the processor's cache

logger = logging.getLogger(__name__)


def compress(stored: StoredModel, to: str, out: PathLike) -> None:
    if stored.quantization:
        raise UserError(
            f"the model is already compressed to {stored.quantization['format']}, and rounding twice would "
            "lose more; start from the original"
        )
    weights = tqdm(stored.weights.items(), desc=to, unit=" tensors", disable=None, leave=False)
    write_model(
        out,
        stored.config,
        compress_tensors(weights, to),
        tokenizer=stored.tokenizer,
        end_id=stored.end_id,
        pad_id=stored.pad_id,
        quantization={"format": to} if to.startswith("int") else None,
    )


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


def perplexity(scores: Sequence[Score]) -> float:
    """Over all the tokens of all the texts."""
    return Score([], [logprob for score in scores for logprob in score.logprobs]).perplexity or math.nan
