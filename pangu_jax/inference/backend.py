"""Which kernels run a model, and at which batch sizes they are compiled."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pangu_jax.kernels.xla import paged_attention as attention
from pangu_jax.kernels.xla.matrix import Matrix


@dataclass(frozen=True)
class Backend:
    """The defaults are XLA's kernels, for any device."""

    matrix: type[Matrix] = Matrix
    attend: Callable[..., Array] = attention.attend
    buckets: tuple[int, ...] = (16, 64, 256)  # tokens a step
    compiler_options: dict[str, Any] | None = field(default=None, hash=False)
    before_step: Callable[[], None] = lambda: None
    look: Callable[[attention.View, attention.Cache], Any] = lambda view, _: view  # once, for every `attend`
    narrow_cache: DTypeLike = jnp.uint16  # of a compressed model; see `Cache`
    layers_a_turn: int = 1  # of the loop over layers
    steps_ahead: int = 0  # or 1: a step is begun before the tokens of the last have reached the host
