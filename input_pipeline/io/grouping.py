"""Cutting a stream into groups."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def in_groups(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """A group ends with the item that brings it to `limit`."""
    group, size = [], 0
    for item in items:
        group.append(item)
        size += size_of(item)
        if size >= limit:
            yield group
            group, size = [], 0
    if group:
        yield group


def split_before(items: Iterable[T], is_first: Callable[[T], bool]) -> Iterator[list[T]]:
    """A new group begins at each item that `is_first`."""
    group: list[T] = []
    for item in items:
        if is_first(item) and group:
            yield group
            group = []
        group.append(item)
    if group:
        yield group
