"""Generating and scoring on a GPU, against the float64 reference."""

import numpy as np
import pytest

import pangu_jax
from pangu_jax.quantization.rounding import FORMATS
from tests.inference import models
from tests.inference.models import random_ids, random_model

pytestmark = pytest.mark.gpu
# Heads of 80, and matrices that Hopper's kernels take, in more runs than are in flight at once.
WHOLE_TILES = {"hidden_size": 640, "num_heads": 8, "ffn_size": 8320, "vocab_size": 448, "seq_len": 400}


@pytest.mark.parametrize("to", ["float32", *FORMATS])
def test_a_model_of_uneven_sizes(to):
    stored, prompt = random_model(to), random_ids(20)
    completion = pangu_jax.load(stored).generate(prompt, max_tokens=8, seed=0)
    expected = models.logprobs(stored, prompt + completion.ids)[-8:]
    tolerance = 1e-4 if to == "float32" else 0.1  # activations are rounded to bfloat16 for each product
    np.testing.assert_allclose([token.logprob for token in completion.tokens], expected, atol=tolerance)


@pytest.mark.parametrize("to", ["bfloat16", "int8"])
def test_streams_that_share_prefixes_and_reuse_cells(to):
    stored, shared = random_model(to, std=0.04, **WHOLE_TILES), random_ids(150)
    prompts = [shared[:length] + random_ids(more) for length in (0, 70, 150) for more in (1, 9, 200)]
    model = pangu_jax.load(stored, streams=4, cache_tokens=900)
    completions = model.generate(prompts, max_tokens=12, seed=0)
    texts = [prompt + completion.ids for prompt, completion in zip(prompts, completions, strict=True)]
    for text, completion, score in zip(texts, completions, model.score(texts), strict=True):
        expected = models.logprobs(stored, text)
        for actual in [token.logprob for token in completion.tokens], score.logprobs:
            np.testing.assert_allclose(actual, expected[-len(actual) :], atol=0.1)
