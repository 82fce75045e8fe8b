import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from input_pipeline.dataset import prepared
from input_pipeline.dataset.training_data import open_training_data
from partitioning.mesh import build_mesh, device_grid
from partitioning.plan import Plan
from partitioning.reading import BatchLoader
from tests.commands import here
from tests.input_pipeline.texts import made_up, write_texts


def loaders(plan, batch_size, devices_a_process):
    count = plan.data * plan.pipeline * plan.tensor
    devices = [
        SimpleNamespace(id=n, process_index=n // devices_a_process, platform="gpu") for n in range(count)
    ]
    mesh = SimpleNamespace(devices=device_grid(plan, devices))
    return [BatchLoader(mesh, batch_size, process) for process in range(count // devices_a_process)]


@pytest.mark.parametrize("devices_a_process", [1, 2, 3, 4, 12])
@pytest.mark.parametrize("batch_size", [2, 10, 24])
def test_each_row_is_read_by_exactly_one_process(batch_size, devices_a_process):
    each = loaders(Plan(data=2, pipeline=3, tensor=2), batch_size, devices_a_process)
    assert sorted(row for loader in each for row in loader.own_rows) == list(range(batch_size))


@pytest.mark.parametrize("batch_size", [2, 10, 16])
def test_gathered_slices_are_the_batch(batch_size):
    mesh = build_mesh(Plan(data=2, pipeline=2, tensor=2), jax.devices()[:8])
    loader = BatchLoader(mesh, batch_size, 0)
    loader._gathers = True  # as when the peers are in several processes
    ids = np.arange(batch_size * 3, dtype=np.int32).reshape(-1, 3) + 1
    for sent, placed in zip((ids, ids / np.float32(2)), loader.put((ids, ids / np.float32(2))), strict=True):
        assert placed.sharding.is_equivalent_to(NamedSharding(mesh, PartitionSpec("data")), 2)
        for shard in placed.addressable_shards:
            np.testing.assert_array_equal(shard.data, sent[shard.index])


def test_200b_on_2048_processes_makes_under_2000_reads_a_second(tmp_path, monkeypatch):
    chosen = json.loads(here("plan", "--config=200b", "--hardware=h100", "--chips=2048", "--json"))
    plan = Plan(**{name: chosen["parallel"][name] for name in ("data", "tensor", "pipeline")})
    text = write_texts(tmp_path / "a.jsonl", made_up(3000))
    data = open_training_data(str(text), root=None, validation=None, tokenizer=None, vocab_size=300)
    reads, read = [], prepared.read_range
    monkeypatch.setattr(prepared, "read_range", lambda *span: reads.append(span) or read(*span))
    for loader in loaders(plan, 512, 1):
        data.rows(0, 1, 512, 1024, loader.own_rows)
    print(f"{len(reads)} reads a step, {len(reads) / chosen['step_seconds']:.0f} a second")
    assert 512 <= len(reads) < 2000 * chosen["step_seconds"]
