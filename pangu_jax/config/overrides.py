"""Setting the fields of nested frozen dataclasses by dotted name, from flags or from stored JSON."""

import dataclasses
import difflib
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from input_pipeline.io.errors import UserError

T = TypeVar("T")


def override(config: T, values: Mapping[str, Any], prefix: str = "") -> T:
    """`config` with `{"a.b": value}` applied. Text is parsed by the field's type.

    Each dataclass is rebuilt once, so fields that only make sense together can change together.
    """
    hints = typing.get_type_hints(type(config))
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
    for name, value in vars(config).items():
        if dataclasses.is_dataclass(value):
            flat.update({f"{name}.{inner}": item for inner, item in flatten(value).items()})
        else:
            flat[name] = value
    return flat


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
        items = value.strip("()[]").split(",") if isinstance(value, str) else value
        if not isinstance(items, list | tuple):
            items = [items]
        return tuple(_convert(path, item, options[0]) for item in items if item != "")
    text = str(value).strip()
    if origin is Literal or hint is bool:
        choices = {"true": True, "false": False} if hint is bool else {str(o): o for o in options}
        if text.lower() not in choices:
            raise UserError(f"{path}={value} must be one of {', '.join(choices)}")
        return choices[text.lower()]
    if hint in (int, float):
        try:
            return hint(text)
        except ValueError:
            raise UserError(f"{path}={value} must be a {'whole ' * (hint is int)}number") from None
    return hint(value)
