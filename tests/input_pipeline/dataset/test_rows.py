import ast
import itertools
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from input_pipeline.dataset import rows as rows_module
from input_pipeline.dataset.rows import Source, pack, shuffled, training_rows

END = 0
quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def numbered(count, first=1, seed=0):
    """Tokens that all differ, but for the end tokens among them."""
    tokens = np.arange(first, first + count)
    tokens[np.random.default_rng(seed).random(count) < 0.1] = END
    tokens[-1] = END
    return tokens


def batch(sources, step=1, batch_size=8, seq_len=16, seed=0, **options):
    return training_rows(
        sources, seed=seed, step=step, batch_size=batch_size, seq_len=seq_len, end_id=END, **options
    )


def packed_by_hand(window, seq_len, pad_id):
    columns, position, segment = [], 0, 0
    for token, target in itertools.pairwise(window):
        columns.append((token, target, position, segment, token != END))
        position, segment = (0, segment + 1) if token == END else (position + 1, segment)
    padding_segment = columns[-1][3] + 1
    return columns + [(pad_id, pad_id, at, padding_segment, 0) for at in range(seq_len - len(columns))]


@quick
@given(
    st.lists(st.lists(st.integers(0, 3), min_size=2, max_size=11), min_size=1), st.sampled_from([END, 3, 9])
)
def test_packing_matches_a_plain_loop_even_when_pad_is_the_end_token(windows, pad_id):
    rows = pack([np.array(window) for window in windows], 10, end_id=END, pad_id=pad_id)
    np.testing.assert_array_equal(
        np.stack(rows, -1), [packed_by_hand(window, 10, pad_id) for window in windows]
    )
    assert [array.dtype for array in rows] == [np.int32] * 4 + [np.float32]


@quick
@given(st.integers(1, 300), st.integers(0, 2**64 - 1))
def test_the_shuffle_is_a_permutation(count, key):
    assert sorted(shuffled(index, count, key) for index in range(count)) == list(range(count))


def test_each_pass_holds_every_token_once_in_a_new_order_and_with_new_cuts():
    tokens = numbered(16 * 200)
    passes = [batch([Source(tokens, 1)], step=step, batch_size=200) for step in (1, 2)]
    passes.append(batch([Source(tokens, 1)], batch_size=200, seed=1))
    for rows in passes:
        np.testing.assert_array_equal(np.sort(rows.targets, None), np.sort(tokens))
        assert ((rows.targets == rows.ids + 1) | (rows.targets == END))[rows.weights == 1].all()
        assert abs(np.corrcoef(rows.ids.max(1), np.arange(200))[0, 1]) < 0.25
    assert len({frozenset(rows.ids[:, 0]) for rows in passes}) == 3


def test_a_source_shorter_than_a_row_still_fills_it():
    rows = batch([Source(np.array([5, 6, END]), 1)], seq_len=9)
    assert (np.sort(rows.targets) == [0, 0, 0, 5, 5, 5, 6, 6, 6]).all()


@quick
@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=5), st.integers(1, 10**12))
def test_weights_are_shares_of_every_batch(weights, step):
    sources = [Source(np.full(10 * 3**which, which + 1), weight) for which, weight in enumerate(weights)]
    counts = np.bincount(batch(sources, step, batch_size=64, seq_len=2).ids[:, 0], minlength=len(weights) + 1)
    np.testing.assert_allclose(counts[1:], 64 * np.array(weights) / sum(weights), atol=len(weights))


def test_mixing_neither_skips_nor_repeats_a_sources_rows():
    sources = [Source(numbered(16 * 12, 1000 * which + 1), weight) for which, weight in enumerate([3, 1, 2])]
    targets = np.concatenate([batch(sources, step).targets for step in range(1, 11)])
    for which, source in enumerate(sources):
        first_pass = targets[targets.max(1) // 1000 == which][:12]
        np.testing.assert_array_equal(np.sort(first_pass, None), np.sort(source.tokens))


def test_hosts_read_only_their_own_rows_at_any_step_of_any_size_of_data():
    class Vast:
        read = 0

        def __len__(self):
            return 10**15

        def __getitem__(self, span):
            self.read += span.stop - span.start
            return np.arange(span.start, span.stop) % 70_001

    whole, tokens = batch([Source(Vast(), 1)], step=10**12), Vast()
    own = batch([Source(tokens, 1)], step=np.int64(10**12), rows=np.array([6, 1]))
    np.testing.assert_array_equal(np.stack(own), np.stack(whole)[:, [6, 1]])
    assert tokens.read == 2 * 17
    with pytest.raises(ValueError, match="step 0"):
        batch([Source(tokens, 1)], step=0)


def test_the_order_never_changes():
    """Stored runs resume by it, so these numbers are part of the format."""
    rows = batch(
        [Source(np.arange(1, 1001), 2), Source(np.arange(2001, 2501), 1)], step=40, batch_size=4, seed=7
    )
    assert rows.ids[:, 0].tolist() == [2269, 827, 739, 2477]


def test_the_file_needs_only_numpy():
    tree = ast.parse(Path(rows_module.__file__).read_text())
    modules = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names == {"numpy"}
