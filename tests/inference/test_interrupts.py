"""A loaded model survives exceptions and interrupts, and leaves the process as it found it."""

import gc
import itertools
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace

import jax
import numpy as np
import pytest

import pangu_jax
from tests.commands import ROOT, environment
from tests.inference import models
from tests.inference.models import random_ids, random_model, saved, small_tokenizer

STORED = random_model(tokenizer=small_tokenizer(), end_id=7)
PROMPTS = [random_ids(9), random_ids(9)[:6] + random_ids(2), random_ids(3)]
SETTINGS = {"max_tokens": 5, "seed": 3, "frequency_penalty": 1, "score_prompt": True, "stop": "。。"}
CALLS = {
    "generate": lambda model: model.generate(PROMPTS, **SETTINGS),
    "stream": lambda model: "".join(model.stream(PROMPTS[0], **SETTINGS)),
    "score": lambda model: model.score(PROMPTS),
}


@contextmanager
def at_moment(moment, action):
    """Python runs a signal's handler as a function starts or a built-in returns. Counts those moments."""
    count = [0]

    def profile(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__:
            count[0] += 1
            if count[0] == moment:
                action()

    sys.setprofile(profile)
    try:
        yield count
    finally:
        sys.setprofile(None)


def interrupt():
    raise KeyboardInterrupt


def assert_same(actual, expected):
    for got, wanted in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert got == (pytest.approx(wanted, abs=2e-5) if isinstance(wanted, float) else wanted)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # interrupts in finalizers
@pytest.mark.parametrize(
    ("kernels", "steps_ahead"), [("xla", 1), pytest.param("cpu", 0, marks=pytest.mark.slow)]
)
def test_the_next_answer_is_right_after_an_interrupt_at_any_moment(kernels, steps_ahead):
    model = pangu_jax.load(STORED, kernels=kernels, streams=3)
    (engine,), random = model.engines, np.random.default_rng(steps_ahead)
    engine.decoder.kernels = replace(engine.decoder.kernels, steps_ahead=steps_ahead)
    engine.warm_up()
    expected = {name: call(model) for name, call in CALLS.items()}
    for prompt, score, answer in zip(PROMPTS, expected["score"], expected["generate"], strict=True):
        logprobs = [token.logprob for token in answer.prompt_tokens + answer.tokens]
        np.testing.assert_allclose(logprobs, models.logprobs(STORED, prompt + answer.ids), atol=2e-5)
        np.testing.assert_allclose(score.logprobs, models.logprobs(STORED, prompt), atol=2e-5)
    moments = {}
    for name, call in CALLS.items():
        with at_moment(0, interrupt) as moments[name]:
            call(model)
    bystander_text, interrupts = "".join(model.stream(PROMPTS[2], max_tokens=8, seed=1)), 0
    while interrupts < 200:
        bystander = model.stream(PROMPTS[2], max_tokens=8, seed=1)  # stays open through the interrupts
        begun = next(bystander)
        for name in random.choice(list(CALLS), random.integers(1, 3)):  # the second may cut a recovery short
            try:
                with at_moment(random.integers(1, moments[name][0]), interrupt):
                    CALLS[name](model)
            except KeyboardInterrupt:
                interrupts += 1
        name = random.choice(list(CALLS))
        assert_same(CALLS[name](model), expected[name])
        assert begun + "".join(bystander) == bystander_text
    assert_same(on_another_thread(lambda: CALLS["generate"](model)), expected["generate"])  # no lock is held


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_recovery_may_be_interrupted_at_every_moment():
    model, expected = pangu_jax.load(STORED, streams=1), models.logprobs(STORED, PROMPTS[0])
    (engine,) = model.engines
    for moment in itertools.count(1):
        with pytest.raises(KeyboardInterrupt):
            engine._exclusively(interrupt)
        with suppress(KeyboardInterrupt), at_moment(moment, interrupt) as reached:
            engine.step()
        np.testing.assert_allclose(model.score(PROMPTS[0]).logprobs, expected, atol=2e-5)
        if reached[0] < moment:
            break
    assert moment > 100


def on_another_thread(call):
    results = []
    thread = threading.Thread(target=lambda: results.append(call()), daemon=True)
    thread.start()
    thread.join(120)
    assert results, "it hangs or fails"
    return results[0]


def test_the_collector_may_close_an_abandoned_stream_during_a_step(monkeypatch):
    model = pangu_jax.load(STORED)
    expected, decoder = CALLS["generate"](model), model.engines[0].decoder
    gc.disable()
    try:
        cycle = [model.stream(PROMPTS[0], max_tokens=30, ignore_end=True, seed=0)]
        next(cycle[0])
        cycle.append(cycle)  # as a traceback makes
        del cycle
        step = decoder.step
        monkeypatch.setattr(decoder, "step", lambda batch: (gc.collect(0), step(batch))[1])
        assert_same(on_another_thread(lambda: CALLS["generate"](model)), expected)
    finally:
        gc.enable()


@pytest.mark.parametrize("call", ["generate", "score"])
def test_a_failure_on_one_copy_does_not_wait_for_the_others_work(call, monkeypatch):
    model, failed, steps = pangu_jax.load(STORED, devices=jax.devices()[:2]), threading.Event(), []
    first, second = (engine.decoder for engine in model.engines)
    step = second.step
    monkeypatch.setattr(first, "step", lambda _: failed.set() or interrupt())
    monkeypatch.setattr(second, "step", lambda batch: steps.append(failed.wait()) or step(batch))
    with suppress(KeyboardInterrupt):
        getattr(model, call)([random_ids(40, seed) for seed in range(2000)])
    assert failed.is_set() and len(steps) < 75  # of over 150


PROGRAM = """
import logging, multiprocessing, os, signal, sys, threading
import jax, pangu_jax

def settings():
    handlers = [signal.getsignal(number) for number in signal.Signals]
    return dict(os.environ), jax.config.values, logging.root.level, logging.root.handlers[:], handlers

def in_worker(call):
    try:
        return eval(call)
    except Exception as error:
        return str(error)

before = settings()
model = pangu_jax.load(sys.argv[1], kernels="cpu")
assert settings() == before
model.generate("a", max_tokens=1)
for _ in model.stream("a", max_tokens=3, seed=0):
    assert settings() == before
assert settings() == before
assert os.listdir(os.environ["PANGU_CACHE"] + "/compiled")

with multiprocessing.get_context("fork").Pool(1) as pool:
    afresh = "pangu_jax.load(sys.argv[1])", "pangu_jax.train('tiny', sys.argv[1] + '-run')"
    for call in "model.generate('a')", "model.score('ab')", *afresh:
        assert 'get_context("spawn")' in pool.apply_async(in_worker, [call]).get(60)
    assert pool.apply_async(in_worker, ["len(model.encode('a'))"]).get(60) == 1

for thread in set(threading.enumerate()) - {threading.main_thread()}:
    thread.join(60)
assert threading.active_count() == 1
assert model.generate("a", max_tokens=2, ignore_end=True).finish_reason == "length"
"""


@pytest.mark.slow
def test_load_leaves_the_process_as_it_was_and_a_forked_worker_says_why_it_cannot_run(tmp_path):
    variables = {name: value for name, value in environment().items() if "_CACHE_" not in name}
    command = [sys.executable, "-c", PROGRAM, saved(STORED, tmp_path / "model")]
    subprocess.run(command, env=variables | {"PANGU_CACHE": str(tmp_path)}, cwd=ROOT, check=True)
