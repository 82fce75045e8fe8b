"""A model that answers at random, and at once."""

from types import SimpleNamespace

import numpy as np

from pangu_jax.evaluation.catalog import TASKS
from pangu_jax.evaluation.run import Options, evaluate, outcomes_from, summarize
from pangu_jax.evaluation.splits import load_split
from tests.evaluation.made_up import ALPHABET


class Guesser:
    def __init__(self, tokenizer, seq_len=1024, says=None):
        self.tokenizer, self.config, self._says = tokenizer, SimpleNamespace(seq_len=seq_len), says
        self._rng = np.random.default_rng(0)
        self.pairs, self.streams, self.end_id = [], [], tokenizer.end_id

    def score_continuations(self, pairs):
        self.pairs += pairs
        return [-self._rng.exponential(size=len(scored)) for _, scored in pairs]

    def new_request(self, ids, settings):
        assert 0 < len(ids) <= self.config.seq_len
        return ids, settings

    def complete(self, streams):
        self.streams += streams
        return [
            SimpleNamespace(text=self._says or "".join(self._rng.choice(list(ALPHABET), 2))) for _ in streams
        ]


def run_task(model, task, data, **options):
    task, options = TASKS.get(task) if isinstance(task, str) else task, Options(**options)
    split = load_split(task, data, split=options.split, limit=options.limit, seed=options.seed)
    samples = evaluate(model, task, split, options)
    return summarize(task, split, outcomes_from(split, samples)), samples
