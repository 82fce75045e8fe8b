"""Trees of weights of which only some learn. A part is the same tree, with None for what it leaves out."""

from typing import Any

import jax

Tree = Any


def select(part: Tree, whole: Tree) -> Tree:
    """The leaves of `whole` at the places where `part` has one."""
    return jax.tree.map(lambda x, other: None if other is None else x, whole, part)


def merge(part: Tree, whole: Tree) -> Tree:
    """`whole`, with the leaves of `part` in place of its own."""
    return jax.tree.map(lambda x, other: x if other is None else other, whole, part)
