"""MindSpore's strategy files, which say how each parameter is laid out over the ranks."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from operator import index

from etils import epath

from ascend_bridge import wire
from ascend_bridge.runner.layout import WHOLE, Layout, Shape
from input_pipeline.io.errors import UserError

MAX_FILE_BYTES = 64 << 20


@dataclass(frozen=True)
class Placement:
    stage: int
    layout: Layout

    @property
    def ranks(self) -> range:
        return range(self.stage * self.layout.ranks, (self.stage + 1) * self.layout.ranks)


Strategy = Mapping[str, Placement]


def read_strategy(path: epath.Path) -> dict[str, Placement]:
    """One stage's file, a file merged by MindSpore, or a folder with a file for each stage."""
    files = (
        sorted(f for f in path.iterdir() if f.suffix.lower() in (".json", ".ckpt"))
        if path.is_dir()
        else [path]
    )
    strategy: dict[str, Placement] = {}
    for file in files:
        for name, placement in _read_file(file):
            # A tied table may be listed in two stages; either copy serves.
            strategy.setdefault(name, placement)
    if not strategy:
        raise UserError(f"{path} is not a MindSpore strategy file: it lists no parameter layout")
    return strategy


def stage_file(stage: int, layouts: Mapping[str, Layout]) -> bytes:
    """In the protobuf form: from JSON, MindSpore cannot gather a pipeline's safetensors."""

    def dims(sizes: Shape) -> bytes:
        return wire.message(*((1, size) for size in sizes))

    def layout_item(name: str, layout: Layout) -> bytes:
        uneven_splits = (3, b""), (4, b""), (5, 0)  # unused, but readers expect them
        axes = (1, dims(layout.mesh)), (2, dims(layout.tensor_map))
        body = wire.message(*axes, *uneven_splits, (6, layout.shard_step), (7, layout.shard_size))
        return wire.message((1, name.encode()), (2, body))

    # MindSpore takes a file's stage from its first operator. The runner derives its operators from the plan.
    name, layout = next(iter(layouts.items()))
    splits = dims(Layout(layout.mesh, layout.tensor_map).cuts)
    operator = wire.message((1, f"Load_{name}".encode()), (2, wire.message((1, stage), (2, splits))))
    return wire.message((1, 1), (2, operator), *((3, layout_item(*item)) for item in layouts.items()))


def _read_file(file: epath.Path) -> Iterator[tuple[str, Placement]]:
    if file.stat().length > MAX_FILE_BYTES:
        raise UserError(f"{file} is not a MindSpore strategy file: it is over {MAX_FILE_BYTES >> 20} MiB")
    try:
        parse = _parse_json if file.suffix.lower() == ".json" else _parse_protobuf
        file_stage, layouts = parse(file.read_bytes())
        for name, layout in layouts.items():
            if min(layout.mesh) < 1 or not all(WHOLE <= m < len(layout.mesh) for m in layout.tensor_map):
                raise ValueError(f"the layout of {name} does not fit its mesh")
            stage, _, name = name.rpartition("-")  # merged files put the stage in front
            yield name, Placement(int(stage) if stage else file_stage, layout)
    except (ValueError, IndexError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{file} is truncated or not a MindSpore strategy file ({error})") from None


def _parse_json(data: bytes) -> tuple[int, dict[str, Layout]]:
    root = json.loads(data)
    stage = next((item["stage"] for item in root.get("parallel_strategy_item", {}).values()), 0)
    return index(stage), {
        name: Layout(
            tuple(map(index, item["dev_matrix"])) or (1,),
            tuple(map(index, item["tensor_map"])),
            index(item["opt_weight_shard_step"]),
            index(item["opt_weight_shard_size"]),
        )
        for name, item in root["parallel_layout_item"].items()
    }


def _parse_protobuf(data: bytes) -> tuple[int, dict[str, Layout]]:
    root = wire.fields(data)
    stage = wire.fields(wire.fields(root[2][0])[2][0])[1][0] if root[2] else 0
    layouts = {}
    for item in map(wire.fields, root[3]):
        layout = wire.fields(item[2][0])
        mesh, tensor_map = (tuple(wire.fields(layout[number][0])[1]) for number in (1, 2))
        layouts[item[1][0].decode()] = Layout(mesh or (1,), tensor_map, layout[6][0], layout[7][0])
    return stage, layouts
