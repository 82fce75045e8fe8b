"""Why a search found nothing, and what would work."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from partitioning.plan import Plan
from partitioning.planner.hardware import Hardware
from partitioning.planner.search import Search


def why_none_is_valid(search: Search) -> str:
    free = replace(search, fixed={})
    if not _has_plans(free):
        return _why_chips_do_not_divide(search)
    for name in search.fixed:
        if others := list(search.without(name).plans()):
            problem = _problem(search, replace(others[0], **{name: search.fixed[name]}))
            return f"{problem}. {_options(search, name, others)}"
    example = next(free.plans())  # more than one field is at fault
    return f"{_problem(search, replace(example, **search.fixed))}. What is left unset is chosen to suit."


def why_none_fits(search: Search, other_hardware: Sequence[Search]) -> str:
    """`other_hardware` are the same model's searches on the chips that are worth suggesting."""
    best, hardware = search.least_memory(), search.hardware
    lines = [
        f"{search.program.weight_count:,} weights do not fit on {search.chips:,} × {hardware.name}"
        f"{' with ' + _settings(search) if search.fixed else ''}: the leanest plan needs about "
        f"{best.memory_gib:,.1f} GiB a chip, and a chip has {hardware.memory_gib:,.1f}."
    ]
    if search.fixed and replace(search, fixed={}).ranked:
        return " ".join([*lines, *_ways_out(search)])
    clusters = [
        _cluster(other.hardware, chips) for other in other_hardware if (chips := other.smallest_cluster())
    ]
    if not clusters:
        return f"{lines[0]} No cluster would hold it: lower the model's sizes, or raise train.batch_size."
    return f"{lines[0]} The smallest cluster that would do: {', or '.join(clusters)}."


def _ways_out(search: Search) -> Iterator[str]:
    for name in search.fixed:
        if fitting := search.without(name).ranked:
            yield _options(search, name, (estimate.plan for estimate in fitting))
    yield f"With every field unset, this fits: {replace(search, fixed={}).ranked[0].plan}"


def _problem(search: Search, plan: Plan) -> str:
    """What is wrong with a plan that was made to take the fixed fields."""
    others = plan.tensor * plan.pipeline
    if "data" not in search.fixed and search.chips % others == 0:
        plan = replace(plan, data=search.chips // others)
    for problem in plan.problems(search.program.work, search.chips):
        # Name only a field that the user set. The values that `problem` offers ignore the other fields.
        if any(f"parallel.{name}=" in problem for name in search.fixed) and "×" not in problem:
            return problem.partition("; choose")[0]
    batch_size = search.program.work.batch_size
    return f"no plan for {_devices(search)} and train.batch_size={batch_size} has {_settings(search)}"


def _why_chips_do_not_divide(search: Search) -> str:
    work, free = search.program.work, replace(search, fixed={})
    fewer = min(search.chips - 1, work.batch_size * work.num_heads * work.num_layers)
    usable = next(chips for chips in range(fewer, 0, -1) if _has_plans(replace(free, chips=chips)))
    batch = -(-work.batch_size // search.chips) * search.chips
    return (
        f"{search.chips:,} devices cannot share this model: parallel.data must divide "
        f"train.batch_size={work.batch_size}, parallel.tensor model.num_heads={work.num_heads}, and "
        f"parallel.pipeline model.num_layers={work.num_layers}, and no three such numbers multiply to "
        f"{search.chips:,}. Use {usable:,} devices, or set train.batch_size={batch}."
    )


def _has_plans(search: Search) -> bool:
    return next(search.plans(), None) is not None


def _options(search: Search, name: str, plans: Iterable[Plan]) -> str:
    values = ", ".join(map(_word, sorted({getattr(plan, name) for plan in plans})))
    given = " and the other fields as set" if len(search.fixed) > 1 else ""
    return f"With {_devices(search)}{given}, parallel.{name} can be one of [{values}]."


def _devices(search: Search) -> str:
    return f"{search.chips:,} device{'s' * (search.chips > 1)}"


def _settings(search: Search) -> str:
    return ", ".join(f"parallel.{name}={_word(value)}" for name, value in search.fixed.items())


def _cluster(hardware: Hardware, chips: int) -> str:
    return f"{chips:,} × {hardware.name}"


def _word(value: Any) -> str:
    return str(value).lower()
