"""A run that starts from another's weights reads first the rows that its bases have not seen."""

import json
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from input_pipeline.dataset.rows import Reading, Source, training_rows
from input_pipeline.dataset.training_data import TrainingData
from pangu_jax.storage.run_folder import RunFolder
from tests.ascend_bridge.runs import exported
from tests.input_pipeline.texts import ESSAYS, write_texts
from tests.runs import run_config


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    essays = [essay[:200] for essay in ESSAYS[:12]]
    return write_texts(folder / "a.jsonl", essays[:4]), write_texts(folder / "b.jsonl", essays[4:])


@pytest.fixture
def rows_of(train_on, tmp_path, monkeypatch):
    """Trains, and returns the rows that the steps were given."""
    read, given = TrainingData.read_ahead, {}

    def recorded(self, seed, steps, *args, **options):
        for step, rows in zip(steps, read(self, seed, steps, *args, **options), strict=True):
            given[step] = rows
            yield rows

    def rows_of(name, sources, stop_at=None, **fields):
        given.clear()
        config = run_config(data__sources=",".join(map(str, sources)), train__steps=4, **fields)
        train_on(1, config, tmp_path / name, stop_at=stop_at)
        assert given
        return [tuple(row) for step in sorted(given) for row in given[step].ids.tolist()]

    monkeypatch.setattr(TrainingData, "read_ahead", recorded)
    return rows_of


def beside(run):
    return {"train__init_from": run, "model__vocab_size": RunFolder(run).read().config.model.vocab_size}


@pytest.mark.slow
def test_a_chain_of_runs_repeats_no_row_whatever_its_seeds_and_mixes(rows_of, texts, tmp_path):
    a, b = texts
    first = rows_of("first", [a, b], model__vocab_size=900)
    second = rows_of("second", [b], **beside(tmp_path / "first"))
    third = rows_of("third", [b, a], train__seed=1, **beside(tmp_path / "second"))
    # Another pass cuts its rows at other places, so compare stretches of text.
    stretches = [row[at : at + 8] for row in first + second + third for at in range(9)]
    assert len(set(stretches)) == len(stretches) == 3 * 16 * 9

    resumed = [rows_of("broken", [b], stop, **beside(tmp_path / "first")) for stop in (2, None)]
    assert resumed[0] + resumed[1] == second

    export = exported(tmp_path / "export", model=tmp_path / "third")
    script = (
        "import pathlib; from runner import data, plan; export = pathlib.Path()\n"
        "print(data.Data(export, plan.RunPlan.read(export / 'run_plan.json')).rows(4).ids.tolist())"
    )
    on_ascend = json.loads(subprocess.check_output([sys.executable, "-B", "-c", script], cwd=export))
    assert list(map(tuple, on_ascend)) == third[-4:]


def test_runs_of_format_version_1_keep_their_rows_and_can_be_a_base(rows_of, texts, tmp_path):
    def as_version_1(run):
        fields = json.loads((run / "run.json").read_text())
        kept = ["tokenizer_hash", "config", "chosen", "data", "end_id", "pad_id"]
        (run / "run.json").write_text(
            json.dumps({name: fields[name] for name in kept} | {"format_version": 1, "frozen_base": None})
        )

    first = rows_of("first", texts, model__vocab_size=900)
    as_version_1(tmp_path / "first")
    assert not {*first} & {*rows_of("second", texts, 2, **beside(tmp_path / "first"))}
    as_version_1(tmp_path / "second")  # which began at the first row, whatever its base had read
    assert rows_of("second", texts, **beside(tmp_path / "first")) == first[8:]


@pytest.mark.parametrize("seed", range(20))
def test_each_pass_holds_every_row_once_however_runs_share_it(seed):
    draw = random.Random(seed)
    count, history, firsts = draw.randint(1, 30), [], []
    for _ in range(6):
        reading = Reading(seed=draw.randint(0, 2), place=0, rows=draw.randint(1, 40))
        source = Source(np.arange(1, 2 * count + 1), 1, tuple(history))
        rows = training_rows(
            [source], seed=reading.seed, step=1, batch_size=reading.rows, seq_len=2, end_id=0
        )
        history.append(reading)
        firsts += rows.ids.tolist()
    for start in range(0, len(firsts), count):
        assert set(Counter(np.ravel(firsts[start : start + count])).values()) == {1}


def test_the_seed_orders_the_unseen_rows_and_the_bases_seed_goes_on_as_the_base_would():
    def rows(seed, count, *history):
        source = Source(np.arange(1, 201), 1, history)
        return training_rows([source], seed=seed, step=1, batch_size=count, seq_len=2, end_id=0).ids.tolist()

    rest, reseeded = rows(0, 100)[30:], rows(1, 70, Reading(0, 0, 30))
    assert rows(0, 70, Reading(0, 0, 30)) == rest
    assert reseeded != rest and sorted(reseeded) == sorted(rest)
