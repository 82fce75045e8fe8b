"""Trainable masks. A mask is a tree of weights, or of their specs, with None for each frozen one."""

from typing import Any

import jax

Tree = Any


def select(mask: Tree, weights: Tree) -> Tree:
    """`weights`, with None wherever the mask has it."""
    return jax.tree.map(lambda x, kept: None if kept is None else x, weights, mask)


def merge(selected: Tree, weights: Tree) -> Tree:
    """`weights`, with the leaves of `selected` in place of its own."""
    return jax.tree.map(lambda x, new: x if new is None else new, weights, selected)
