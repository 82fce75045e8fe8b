import json
import shutil
import threading
from dataclasses import replace

import numpy as np
import pytest
from etils import epath

from input_pipeline.dataset.prepare import prepare
from input_pipeline.dataset.synthetic import SyntheticTokens
from input_pipeline.dataset.training_data import Part, TrainingData, open_training_data
from input_pipeline.io.errors import UserError
from input_pipeline.io.shared_reads import following, publishing, read_once
from input_pipeline.readers.text_files import find_text_files
from input_pipeline.tokenizer.tokenizer import Tokenizer
from tests.input_pipeline.texts import ESSAYS, SAMPLE, made_up, texts_in, write_texts


@pytest.fixture
def open_data(tmp_path, sample_tokenizer):
    for seed, (name, count) in enumerate([("a", 300), ("b", 100)]):
        write_texts(tmp_path / f"{name}.jsonl", made_up(count, seed))
    defaults = {"root": str(tmp_path), "validation": None, "tokenizer": sample_tokenizer, "vocab_size": 1000}
    return lambda sources, **options: open_training_data(str(sources), **defaults | options)


def texts_of(sources, data):
    return [text for source in sources for text in texts_in(source.tokens, data.tokenizer)]


def test_a_small_part_is_held_out_with_all_its_copies_and_nothing_else_is_lost(tmp_path, open_data):
    texts = made_up(300)
    write_texts(tmp_path / "copies.jsonl", [*texts[::-1], *texts, *made_up(300, seed=5)])
    data = open_data("a.jsonl,copies.jsonl")
    held_out = set(texts_of(data.validation, data))
    assert 10 < len(held_out) < 60
    everything = [*texts, *texts[::-1], *texts, *made_up(300, seed=5)]
    assert held_out < set(everything)
    assert texts_of(data.sources, data) == [text for text in everything if text not in held_out]
    assert sum(part.documents for part in data.parts) == len(texts_of(data.sources, data))


@pytest.mark.parametrize("sources", [".", "a.jsonl,b.jsonl", "a.jsonl=1,b.jsonl=9"])
def test_given_validation_text_is_not_trained_on_even_among_the_sources(tmp_path, open_data, sources):
    write_texts(tmp_path / "a.jsonl", [made_up(100, seed=1)[7], *made_up(300)])
    data = open_data(sources, validation="b.jsonl")
    assert texts_of(data.sources, data) == made_up(300)
    assert texts_of(data.validation, data) == made_up(100, seed=1)
    assert [source.weight for source in data.sources] == [1]
    with pytest.raises(UserError, match="no text is left to train on"):
        open_data("b.jsonl", validation="b.jsonl")


@pytest.mark.parametrize("copies", [1, 3])
def test_a_lone_document_gives_its_end_for_validation(tmp_path, open_data, copies):
    data = open_data(write_texts(tmp_path / "one.jsonl", ["".join(ESSAYS)] * copies))
    (held_out,), trained_on = texts_of(data.validation, data), texts_of(data.sources, data)
    assert [text + held_out for text in trained_on] == ["".join(ESSAYS)] * copies
    assert len(held_out) == pytest.approx(len("".join(ESSAYS)) / 20, rel=0.2)


def test_validation_rows_score_each_token_once(open_data):
    data = open_data("a.jsonl", validation="b.jsonl")
    rows = data.validation_rows(32, 10_000)
    expected = [
        token for text in made_up(100, seed=1) for token in [*data.tokenizer.encode(text), data.end_id][1:]
    ]
    assert rows.targets[rows.weights == 1].tolist() == expected


def test_few_validation_rows_follow_the_sources_shares(tmp_path, open_data):
    for name, word in [("a", "我们"), ("b", "他们")]:
        write_texts(tmp_path / f"{name}.jsonl", [word * length for length in range(20, 200)])
    data = open_data("a.jsonl=1,b.jsonl=3")
    rows = data.validation_rows(16, 8)
    assert sum("他们" in data.tokenizer.decode(ids) for ids in rows.ids) == 6
    assert rows.ids.shape == (8, 16)


def test_shares_follow_size_unless_weights_are_given(open_data):
    data = open_data("a.jsonl,b.jsonl")
    assert [source.weight for source in data.sources] == pytest.approx([0.75, 0.25], abs=0.02)
    data = open_data(" a.jsonl = 10% , b.jsonl=30%, synthetic=0")
    tokens = len(data.sources[1].tokens)
    documents = len(texts_in(data.sources[1].tokens, data.tokenizer))
    report = data.describe(tokens * 4).splitlines()[2].split()
    assert report == [f"{tokens:,}", str(documents), f"{tokens / documents:.0f}", "75.0%", "3.00", "b.jsonl"]


def test_the_fingerprint_follows_content_and_weights_but_not_paths(tmp_path, open_data, sample_tokenizer):
    data = open_data("a.jsonl=1,b.jsonl=2")
    assert json.loads(json.dumps(data.fingerprint)) == data.fingerprint
    shutil.copy(tmp_path / "a.jsonl", tmp_path / "moved.jsonl")
    prepare(find_text_files([f"{tmp_path}/b.jsonl"]), epath.Path(tmp_path / "ready"), sample_tokenizer)
    moved = open_data("moved.jsonl=0.1,ready=0.2", tokenizer=None)
    assert moved.fingerprint == data.fingerprint
    np.testing.assert_array_equal(moved.rows(3, 9, 12, 16), data.rows(3, 9, 12, 16))

    others = [open_data("a.jsonl=1,b.jsonl=3"), open_data("a.jsonl=1,b.jsonl=2", validation=str(SAMPLE))]
    write_texts(tmp_path / "a.jsonl", made_up(300)[::-1])
    others.append(open_data("a.jsonl=1,b.jsonl=2"))
    assert all(other.fingerprint != data.fingerprint for other in others)


def test_raw_text_is_prepared_once(open_data, monkeypatch):
    data = open_data("a.jsonl", tokenizer=None)
    assert data.vocab_size == 1000
    monkeypatch.delattr(Tokenizer, "encode_batch")
    monkeypatch.delattr("input_pipeline.dataset.sources.train_tokenizer")
    for tokenizer in (None, data.tokenizer):
        assert open_data("a.jsonl", tokenizer=tokenizer).fingerprint == data.fingerprint


def test_reading_ahead_gives_each_steps_rows(open_data):
    data, steps = open_data("a.jsonl"), [5, 6, 9, 10, 11, 12]
    ahead = list(data.read_ahead(1, steps, 4, 16, rows=[2, 3]))
    np.testing.assert_array_equal(ahead, [np.stack(data.rows(1, step, 4, 16))[:, 2:] for step in steps])
    assert ahead[0].ids.dtype == np.int32
    assert list(data.read_ahead(1, range(0), 4, 16)) == []


@pytest.mark.parametrize("vocab_size", [2, 10, 70_000])
def test_synthetic_data_needs_no_tokenizer(open_data, vocab_size):
    data = open_data("synthetic", tokenizer=None, vocab_size=vocab_size, may_prepare=False)
    assert data.tokenizer is None
    for rows in (data.rows(0, 1, 8, 512), data.validation_rows(512, 8)):
        assert 0 <= rows.ids.min() <= rows.ids.max() < vocab_size
        assert rows.segments.max() > 0


def test_names_that_look_like_lists_or_weights(tmp_path, open_data):
    for name in ("year=2020", "lang=zh/part.jsonl", "one, two.jsonl"):
        write_texts(tmp_path / (f"{name}/a.jsonl" if "." not in name else name), ESSAYS)
        assert [part.name for part in open_data(name).parts] == [name]
    assert [part.name for part in open_data("year=2020=2,a.jsonl=1").parts] == ["year=2020", "a.jsonl"]


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ("", "pass --config.data.sources="),
        ("web=0.6,books=0.4", r"web, .*books: no such file.*--config.data.sources=.*--config.data.root=DIR"),
        ("a.jsonl=1,b.jsonl", "give every source a weight"),
        ("a.jsonl=-1", "'-1' is not a weight"),
        ("a.jsonl=nan", "'nan' is not a weight"),
        ("a.jsonl,./a.jsonl", "a.jsonl twice"),
        ("https://example.com/a.txt", "only local, gs:// and s3://"),
    ],
)
def test_sources_that_cannot_work_are_refused(open_data, sources, message):
    with pytest.raises(UserError, match=message):
        open_data(sources)


def test_several_hosts_are_told_to_prepare_first(tmp_path, open_data):
    with pytest.raises(
        UserError, match=f"main.py prepare --input={tmp_path}/a.jsonl --out=.* --vocab_size=1000"
    ):
        open_data("a.jsonl", tokenizer=None, may_prepare=False)
    prepare(find_text_files([f"{tmp_path}/a.jsonl"]), epath.Path(tmp_path / "ready"), 500)
    assert open_data("ready", tokenizer=None, may_prepare=False).vocab_size == 500
    with pytest.raises(UserError, match="ready was prepared with another tokenizer"):
        open_data("ready")


def test_many_short_steps_are_fetched_at_once_from_a_store():
    together = threading.Barrier(32)

    class Remote(SyntheticTokens):
        def __getitem__(self, span):
            together.wait(120)
            return super().__getitem__(span)

    data = TrainingData(None, 99, 9, 6, [Part("a", Remote(99, 9), 1, 1.0)], (), {}, is_remote=True)
    plain = replace(data, parts=[Part("a", SyntheticTokens(99, 9), 1, 1.0)])
    steps = range(1, 17)
    np.testing.assert_array_equal(
        list(data.read_ahead(0, steps, 2, 8)), [plain.rows(0, x, 2, 8) for x in steps]
    )


@pytest.mark.parametrize("validation", [None, "b.jsonl"])
def test_other_hosts_get_the_first_hosts_look_ups_and_validation_rows(open_data, monkeypatch, validation):
    def start():
        data = open_data("a.jsonl", validation=validation)
        return data, data.validation_rows(16, 40)

    start()  # the text is now prepared, as it is for several hosts
    log = {}
    with publishing(log.__setitem__):
        first, first_rows = start()
    with monkeypatch.context() as patch, following(log.__getitem__):
        for name in ("prepared.read_range", "prepared.sizes_in", "hash_index.read_range"):
            patch.delattr(f"input_pipeline.dataset.{name}")
        other, other_rows = start()
    np.testing.assert_array_equal(other_rows, first_rows)
    np.testing.assert_array_equal(other.rows(0, 3, 4, 16), first.rows(0, 3, 4, 16))


def test_a_host_reads_for_itself_once_the_first_has_failed_or_has_other_data():
    log = {}
    with pytest.raises(ZeroDivisionError), publishing(log.__setitem__):
        read_once("a", lambda: np.array(1))
        read_once("b", lambda: 1 / 0)
    for keys, expected in (("abc", [1, 2, 2]), ("xab", [2, 2, 2])):
        with following(log.__getitem__):
            assert [read_once(key, lambda: np.array(2)) for key in keys] == expected
