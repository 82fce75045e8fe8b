from dataclasses import dataclass

import numpy as np
import pytest

from input_pipeline.io.errors import UserError
from pangu_jax.planning import workload_of
from partitioning.mesh import device_grid
from partitioning.plan import Plan
from tests.models import small_config


@pytest.mark.parametrize(
    "plan, chips, message",
    [
        (
            Plan(tensor=3),
            3,
            r"parallel.tensor=3 does not divide model.num_heads \(4\); choose one of \[1, 2, 4\]",
        ),
        (Plan(pipeline=3), 3, r"parallel.pipeline=3 .*model.num_layers.*\[1, 2, 4\]"),
        (Plan(pipeline=2, interleave=3), 2, r"parallel.interleave=3 .*\[1, 2\]"),
        (Plan(interleave=2), 1, r"parallel.interleave=2 needs parallel.pipeline"),
        (Plan(data=3), 3, r"parallel.data=3 .*train.batch_size.*\[1, 2, 4, 8\]"),
        (Plan(data=2, microbatches=3), 2, r"parallel.microbatches=3 .*\[1, 2, 4\]"),
        (Plan(data=2, tensor=2), 8, r"is 4 devices, but there are 8; parallel.data=4 would fit"),
    ],
)
def test_a_plan_that_cannot_work_names_values_that_would(plan, chips, message):
    with pytest.raises(UserError, match=message):
        plan.check(workload_of(small_config()), chips)


@dataclass(frozen=True)
class Chip:
    id: int
    process_index: int
    platform: str = "gpu"
    device_kind: str = ""
    coords: tuple = ()
    core_on_chip: int = 0
    slice_index: int = 0


def test_tensor_stays_in_a_server_and_a_pipeline_in_a_rack():
    chips = [Chip(n, n // 8) for n in np.random.default_rng(0).permutation(256)]
    servers = np.vectorize(lambda chip: chip.process_index)(
        device_grid(Plan(data=8, pipeline=4, tensor=8), chips)
    )
    assert (servers == servers[:, :, :1]).all()
    assert (servers // 4 == np.arange(8)[:, None, None]).all()  # racks of four servers


@pytest.mark.parametrize(
    "plan, crossing", [(Plan(data=4, pipeline=2, tensor=4), 0), (Plan(pipeline=8, tensor=4), 1)]
)
def test_only_the_slowest_axis_crosses_tpu_slices(plan, crossing):
    places = [(s, (x, y, z)) for s in range(2) for x, y, z in np.ndindex(2, 2, 4)]
    chips = [Chip(n, n // 4, "tpu", "TPU v4", coords, slice_index=s) for n, (s, coords) in enumerate(places)]
    grid = device_grid(plan, chips)
    slices = np.vectorize(lambda chip: chip.slice_index)(grid)
    assert len(set(grid.flat)) == 32
    assert [axis for axis in range(3) if np.diff(slices, axis=axis).any()] == [crossing]
