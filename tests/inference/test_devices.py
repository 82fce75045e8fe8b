from types import SimpleNamespace

import pytest

from input_pipeline.io.errors import UserError
from pangu_jax.inference.devices import spread
from tests.inference.models import random_model

STORED = random_model()
WEIGHT_BYTES = sum(x.nbytes for x in STORED.weights.values())
SLOT_BYTES = 2 * 3 * 64 * 4  # keys and values, layers, width, float32
LEAST_BYTES = WEIGHT_BYTES + (48 + 256) * SLOT_BYTES  # with room for one context and one step


def cards(count, memory):
    return [SimpleNamespace(memory_stats=lambda: {"bytes_limit": memory}) for _ in range(count)]


@pytest.mark.parametrize(("share", "sizes"), [(2, [1] * 8), (0.9, [2] * 4), (0.5, [4] * 2)])
def test_a_copy_takes_the_fewest_devices_that_hold_it(share, sizes):
    groups, slots = spread(STORED, cards(8, share * LEAST_BYTES), None, 16)
    assert list(map(len, groups)) == sizes
    assert LEAST_BYTES <= WEIGHT_BYTES + slots * SLOT_BYTES < sizes[0] * share * LEAST_BYTES


def test_a_model_that_fits_nowhere_is_refused():
    with pytest.raises(UserError, match="shrink it with `compress`"):
        spread(STORED, cards(2, WEIGHT_BYTES // 2), None, 16)
