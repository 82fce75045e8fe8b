"""A plan as an SVG picture: the timeline of its pipeline, and its places in the racks."""

from collections import defaultdict
from collections.abc import Iterator
from html import escape

import numpy as np

from partitioning.planner.replay import Replay, Span
from partitioning.planner.search import Estimate
from partitioning.rules import DATA, STAGE, mesh_shape
from partitioning.schedule import IDLE, one_forward_one_backward, tick_costs

WIDTH, MARGIN, LABELS, ROW = 960, 20, 64, 15
FORWARD_HUE, BACKWARD_HUE, LOSS_COLOUR, IDLE_COLOUR = 210, 28, "#6a3d9a", "#ececec"
KERNEL_COLOUR, TRANSFER_COLOUR, EXPOSED_COLOUR = "#1b6bbb", "#2e9e5b", "#d7301f"
MOST_PASSES = 4096  # more would be thinner than a pixel
MOST_RACKS, MOST_ROWS, CHIPS_A_ROW = 4, 16, 8


def picture(estimate: Estimate, replay: Replay | None = None) -> str:
    plan = estimate.plan
    racks_top = 120 + ROW * plan.pipeline
    racks, racks_height = _racks(estimate)
    height = racks_top + racks_height + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
            'font-family="sans-serif" font-size="11">',
            _box(0, 0, WIDTH, height, "white"),
            _text(MARGIN, 24, f"{plan.chips:,} × {estimate.hardware.name}: {plan}", size=14),
            '<g transform="translate(0 50)">',
            *(_replayed_timeline(replay) if replay else _timeline(estimate)),
            f'</g><g transform="translate(0 {racks_top})">',
            *racks,
            "</g></svg>\n",
        ]
    )


def _timeline(estimate: Estimate) -> Iterator[str]:
    plan, costs = estimate.plan, estimate.costs
    drawn = min(plan.microbatches, max(1, MOST_PASSES // (2 * plan.pipeline * plan.interleave)))
    schedule = one_forward_one_backward(plan.pipeline, drawn, plan.interleave)
    forward, backward, head = costs.chunk_seconds()
    busy = tick_costs(schedule, forward, backward, head)
    lengths = busy.max(axis=1) + costs.send_seconds()
    left, scale = MARGIN + LABELS, (WIDTH - 2 * MARGIN - LABELS) / lengths.sum()
    starts = np.cumsum(lengths) - lengths

    some = f"{drawn} of its {plan.microbatches}" if drawn < plan.microbatches else str(drawn)
    yield _text(
        MARGIN, 0, f"The pipeline, with {some} microbatches: {lengths.sum():.3g} s predicted", size=12
    )
    paths: dict[str, list[str]] = defaultdict(list)  # one path a colour keeps the file small

    def mark(colour: str, stage: int, start: float, seconds: float) -> None:
        width = seconds * scale
        paths[colour].append(
            f"M{left + start * scale:.1f} {10 + stage * ROW}h{width:.1f}v{ROW - 2}h-{width:.1f}z"
        )

    for stage in range(plan.pipeline):
        yield _text(MARGIN, 20 + stage * ROW, f"stage {stage}")
        mark(IDLE_COLOUR, stage, 0, lengths.sum())
    for (tick, stage), seconds in np.ndenumerate(busy):
        there, back = (int(work.chunk[tick, stage]) for work in (schedule.forward, schedule.backward))
        if there != IDLE:
            mark(_shade(FORWARD_HUE, there, plan.interleave), stage, starts[tick], forward)
        if (stage, there) == (plan.pipeline - 1, plan.interleave - 1):
            mark(LOSS_COLOUR, stage, starts[tick] + forward, head)
        if back != IDLE:
            mark(
                _shade(BACKWARD_HUE, back, plan.interleave),
                stage,
                starts[tick] + seconds - backward,
                backward,
            )
    for colour, marks in paths.items():
        yield f'<path fill="{colour}" d="{"".join(marks)}"/>'

    y = 18 + plan.pipeline * ROW
    legend = {
        "forward": _shade(FORWARD_HUE, 0, 1),
        "backward": _shade(BACKWARD_HUE, 0, 1),
        "loss": LOSS_COLOUR,
    }
    yield from _legend(legend | {"waiting or sending": IDLE_COLOUR}, y)
    if plan.interleave > 1:
        yield _text(left + 420, y + 10, "A stage's later chunks of layers are lighter.")


def _replayed_timeline(replay: Replay) -> Iterator[str]:
    """Each stage has its kernels above, and below them its collectives."""
    left, width, seconds = MARGIN + LABELS, WIDTH - 2 * MARGIN - LABELS, replay.step_seconds
    yield _text(MARGIN, 0, f"The compiled step, replayed: {seconds:.3g} s", size=12)
    middles = (np.arange(width) + 0.5) * seconds / width  # of the pixels

    def lane(spans: list[Span], y: int, height: int, colour: str) -> str:
        begun, ended = (np.searchsorted(sorted(span[side] for span in spans), middles) for side in (0, 1))
        edges = np.flatnonzero(np.diff(begun > ended, prepend=False, append=False)).reshape(-1, 2)
        marks = "".join(f"M{left + start} {y}h{end - start}v{height}h{start - end}z" for start, end in edges)
        return f'<path fill="{colour}" d="{marks}"/>'

    for n, stage in enumerate(replay.stages):
        y, transfers = 10 + n * ROW, [span for stream in stage.transfers.values() for span in stream]
        yield _text(MARGIN, y + 10, f"stage {n}") + _box(left, y, width, ROW - 2, IDLE_COLOUR)
        yield lane(stage.busy, y, ROW - 6, KERNEL_COLOUR) + lane(stage.exposed, y, ROW - 6, EXPOSED_COLOUR)
        yield lane(transfers, y + ROW - 6, 4, TRANSFER_COLOUR)
    legend = {"kernels": KERNEL_COLOUR, "collectives": TRANSFER_COLOUR, "exposed": EXPOSED_COLOUR}
    yield from _legend(legend | {"idle": IDLE_COLOUR}, 18 + len(replay.stages) * ROW)


def _legend(colours: dict[str, str], y: int) -> Iterator[str]:
    for n, (label, colour) in enumerate(colours.items()):
        x = MARGIN + LABELS + 90 * n
        yield _box(x, y, 11, 11, colour) + _text(x + 15, y + 10, label)


def _racks(estimate: Estimate) -> tuple[list[str], int]:
    """The shapes, and their height."""
    plan, hardware, order = estimate.plan, estimate.hardware, estimate.program.software.axis_order
    rack_size = hardware.chips_per_server * hardware.servers_per_rack
    row_size = min(hardware.chips_per_server, CHIPS_A_ROW)
    racks, rows = -(-plan.chips // rack_size), min(MOST_ROWS, -(-min(plan.chips, rack_size) // row_size))
    shape, column = [mesh_shape(plan)[axis] for axis in order], (WIDTH - 2 * MARGIN) // MOST_RACKS
    title = f"The placement: {row_size} chips a row, coloured by stage; a wide gap ends a tensor group"
    shapes = [_text(MARGIN, 0, title, size=12)]
    for rack in range(min(racks, MOST_RACKS)):
        x = MARGIN + rack * column
        shapes.append(_box(x, 10, column - 8, 26 + rows * ROW, "#f6f6f6"))
        shapes.append(_text(x + 6, 25, f"rack {rack + 1} of {racks:,}"))
        for nth in range(min(rack_size, rows * row_size, plan.chips - rack * rack_size)):
            chip, (row, seat) = rack * rack_size + nth, divmod(nth, row_size)
            place = dict(zip(order, np.unravel_index(chip, shape), strict=True))
            colour = f"hsl({300 * place[STAGE] // plan.pipeline},55%,58%)"
            width = 11 if (chip + 1) % plan.tensor else 8
            shapes.append(_box(x + 6 + 12 * seat, 32 + row * ROW, width, ROW - 3, colour))
            if seat == 0:
                shapes.append(_text(x + 108, 42 + row * ROW, f"stage {place[STAGE]}, data {place[DATA]}"))
    return shapes, 36 + rows * ROW


def _shade(hue: int, chunk: int, chunks: int) -> str:
    return f"hsl({hue},75%,{42 + 40 * chunk // chunks}%)"


def _box(x: int, y: int, width: int, height: int, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{colour}"/>'


def _text(x: int, y: int, text: str, size: int = 11) -> str:
    return f'<text x="{x}" y="{y}" font-size="{size}">{escape(text)}</text>'
