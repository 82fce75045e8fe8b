"""A smaller copy of a model, written one tensor at a time."""

import math
from collections.abc import Sequence

from tqdm import tqdm

from input_pipeline.io.errors import UserError
from input_pipeline.io.files import PathLike
from pangu_jax.inference.request import Score
from pangu_jax.quantization.rounding import compress_tensors
from pangu_jax.storage.model_folder import StoredModel, write_model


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


def perplexity(scores: Sequence[Score]) -> float:
    """Over all the tokens of all the texts."""
    return Score([], [logprob for score in scores for logprob in score.logprobs]).perplexity or math.nan
