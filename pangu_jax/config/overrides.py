"""Setting the fields of nested frozen dataclasses by dotted name, from flags or from stored JSON."""

import dataclasses
import difflib
import re
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from input_pipeline.io.errors import UserError

T = TypeVar("T")
LONGEST_RANGE = 100_000


def override(config: T, values: Mapping[str, Any], prefix: str = "") -> T:
    """`config` with `{"a.b": value}` applied. Text is parsed by the field's type.

    Each dataclass is rebuilt once, so fields that only make sense together can change together.
    """
    hints = {
        name: hint for name, hint in typing.get_type_hints(type(config)).items() if name in _fields(config)
    }
    changes: dict[str, Any] = {}
    nested: dict[str, dict[str, Any]] = {}
    for path, value in values.items():
        name, _, rest = path.partition(".")
        is_group = dataclasses.is_dataclass(hints.get(name))
        if name not in hints or is_group != bool(rest):
            raise _unknown_field(prefix + path, [prefix + known for known in flatten(config)])
        if is_group:
            nested.setdefault(name, {})[rest] = value
        else:
            changes[name] = _convert(prefix + name, value, hints[name])
    for name, inner in nested.items():
        changes[name] = override(getattr(config, name), inner, f"{prefix}{name}.")
    return dataclasses.replace(config, **changes)  # type: ignore[type-var]


def flatten(config: Any) -> dict[str, Any]:
    """Every field by its dotted name: what `override` takes."""
    flat = {}
    for name, value in _fields(config).items():
        if dataclasses.is_dataclass(value):
            flat.update({f"{name}.{inner}": item for inner, item in flatten(value).items()})
        else:
            flat[name] = value
    return flat


def whole_number(text: str) -> int:
    """As `int`, but `1e3` is a whole number too."""
    try:
        return int(text)
    except ValueError:
        if not float(text).is_integer():
            raise
        return int(float(text))


def _fields(config: Any) -> dict[str, Any]:
    """Those that a flag can set and JSON can hold. The others are declared with `compare=False`."""
    return {field.name: getattr(config, field.name) for field in dataclasses.fields(config) if field.compare}


def _unknown_field(path: str, known: list[str]) -> UserError:
    close = difflib.get_close_matches(path, known, n=1)
    hint = f"did you mean {close[0]}?" if close else f"the fields are {', '.join(known)}"
    return UserError(f"there is no config field {path}; {hint}")


def _convert(path: str, value: Any, hint: Any) -> Any:
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        words_for_unset = ("",) if options[0] is str or origin is typing.Union else ("", "none")
        unset = value is None or str(value).lower() in words_for_unset
        return None if unset else _convert(path, value, options[0])
    if origin is tuple:
        items = _split(value, options[0]) if isinstance(value, str) else value
        if not isinstance(items, list | tuple | range):
            items = [items]
        if options[0] is int:
            return tuple(number for item in items for number in _numbers(path, item))
        return tuple(_convert(path, item, options[0]) for item in items)
    text = str(value).strip()
    if origin is Literal or hint is bool:
        choices = {"true": True, "false": False} if hint is bool else {str(o): o for o in options}
        if text.lower() not in choices:
            raise UserError(f"{path}={value} must be one of {', '.join(choices)}")
        return choices[text.lower()]
    if hint in (int, float):
        try:
            return whole_number(text) if hint is int else float(text)
        except ValueError:
            raise UserError(f"{path}={value} must be a {'whole ' * (hint is int)}number") from None
    return hint(value)


def _split(listing: str, kind: type) -> list[str]:
    if listing[:1] + listing[-1:] in ("()", "[]"):
        listing = listing[1:-1]
    return [item for item in re.split("[,，]" if kind is int else ",", listing) if item.strip()]


def _numbers(path: str, item: Any) -> range:
    """One whole number, or those of `FIRST-LAST`."""
    ends = re.split(r"(?<=\d)\s*[-–~]", str(item), maxsplit=1)
    first, last = (_convert(path, end, int) for end in (ends[0], ends[-1]))
    if not 0 <= last - first < LONGEST_RANGE:
        raise UserError(f"{path}={item} must be a rising range of at most {LONGEST_RANGE:,} numbers")
    return range(first, last + 1)
