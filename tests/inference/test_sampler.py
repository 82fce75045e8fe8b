import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

import pangu_jax
from pangu_jax.inference.request import Settings
from pangu_jax.inference.sampler import SamplerInput, sample
from tests.inference.models import SHAPE, random_model, small_tokenizer

LOGITS = np.random.default_rng(0).normal(0, 1.5, 300).astype(np.float32)
RANKED = np.argsort(-LOGITS)
PROMPT, ANSWER = RANKED[[0, 200]], RANKED[[1, 1, 2]]
DRAWS = 4000


def exact(settings):
    logits = LOGITS.astype(np.float64)
    for token in {*PROMPT, *ANSWER}:
        logits[token] *= settings.repetition_penalty ** -np.sign(logits[token])
    for token in set(ANSWER):
        logits[token] -= settings.presence_penalty + settings.frequency_penalty * list(ANSWER).count(token)
    kept = np.argsort(-logits)[: settings.top_k or None]
    odds = scipy.special.softmax(logits[kept] / settings.temperature)
    count = np.searchsorted(np.cumsum(odds), settings.top_p) + 1
    probabilities = np.zeros(len(logits))
    probabilities[kept[:count]] = odds[:count] / odds[:count].sum()
    return probabilities


def drawn(each_settings):
    random, history = np.random.default_rng(1), np.concatenate([PROMPT, ANSWER])
    draws = [SamplerInput(0, settings, history, len(PROMPT), random) for settings in each_settings]
    drawn = sample(jnp.asarray(LOGITS[None]), draws, jnp.zeros(DRAWS, int), DRAWS, len(LOGITS), 8)
    return [token.id for token in drawn.tokens(range(len(draws)))]


def fit(ids, probabilities):
    """The p-value of a chi-squared test, with the rare tokens in one class."""
    counts, expected = np.bincount(ids, minlength=len(LOGITS)), probabilities * len(ids)
    if counts[expected == 0].any():
        return 0
    classes = np.where(expected < 5, RANKED[0], np.arange(len(LOGITS)))
    counts, expected = np.bincount(classes, counts), np.bincount(classes, expected)
    return scipy.stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 7},
        {"top_p": 0.6},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.8},
        {"repetition_penalty": 1.4},
        {"presence_penalty": 0.5, "frequency_penalty": 0.5, "top_k": 10},
    ],
)
def test_frequencies_match_the_exact_distribution(fields):
    settings = Settings(**fields)
    ids, probabilities = drawn([settings] * DRAWS), exact(settings)
    assert fit(ids, probabilities) > 0.001
    assert fit(ids, exact(Settings(**fields | {"temperature": settings.temperature * 1.3}))) < 0.001
    assert set(np.flatnonzero(probabilities > 0.005)) <= set(ids)


def test_each_row_has_its_own_settings():
    limits = Settings(temperature=0), Settings(top_k=1), Settings(top_p=0), Settings(temperature=1e-30)
    ids = np.reshape(drawn([*limits, Settings()] * (DRAWS // 5)), (-1, 5))
    assert (ids[:, :4] == RANKED[0]).all()
    assert fit(ids[:, 4], exact(Settings())) > 0.001


@pytest.mark.parametrize("options", [{"kernels": "cpu"}, {"tensor": 4}])
def test_rows_that_pad_the_vocabulary_are_never_drawn(options):
    model = pangu_jax.load(random_model(vocab_size=1001, num_layers=1), **options)
    completions = model.generate([[n] for n in range(112)], max_tokens=45, temperature=100)
    ids = [token for completion in completions for token in completion.ids]
    assert len(ids) > 5000 and 990 < max(ids) <= 1000


def test_ids_that_the_tokenizer_lacks_are_never_drawn():
    model = pangu_jax.load(random_model(tokenizer=small_tokenizer(), vocab_size=1001, num_layers=1))
    assert max(model.generate([5], max_tokens=45, temperature=100).ids) < SHAPE.vocab_size
