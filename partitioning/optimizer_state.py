"""Any optax optimizer on stacked and sharded weights: its state is laid out as the weights are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from input_pipeline.io.errors import UserError
from partitioning.rules import WeightSpec

Tree = Any
LAYER_AXES = {"shared": None, "layers": 0}


class StateArray(NamedTuple):
    """One leaf of an optimizer's state. One that belongs to no weight, such as a count, is replicated."""

    role: tuple[Any, ...]  # its path in the state, down to the tree of weights
    weight: tuple[Any, ...]  # the rest of the path
    spec: WeightSpec | None


def map_state(function: Callable[[StateArray, Any], Any], state: Tree, specs: Tree) -> Tree:
    by_path = dict(jax.tree.leaves_with_path(specs))

    def apply(path: tuple[Any, ...], leaf: Any) -> Any:
        cut = next((n for n in range(len(path)) if path[n:] in by_path), len(path))
        return function(StateArray(path[:cut], path[cut:], by_path.get(path[cut:])), leaf)

    return jax.tree.map_with_path(apply, state)


def per_layer(optimizer: Any, specs: Tree) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """An `init` and `update` that show `optimizer` one layer at a time, so its masks see a bias as 1-D."""
    layers = max((spec.shape[0] for spec in jax.tree.leaves(specs) if spec.stacked), default=1)
    one_layer = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[x.stacked :], jnp.float32), specs)
    state = jax.eval_shape(optimizer.init, one_layer)
    axes = map_state(lambda array, _: 0 if array.spec and array.spec.stacked else None, state, specs)
    return (
        jax.vmap(optimizer.init, (LAYER_AXES,), axes, axis_size=layers),
        jax.vmap(optimizer.update, (LAYER_AXES, axes, LAYER_AXES), (LAYER_AXES, axes), axis_size=layers),
    )


def state_bytes(transform: Callable[[Any], Any], specs: Tree) -> tuple[int, ...]:
    """For each weight, the bytes of state a number. Refuses an optimizer that would silently go wrong."""
    sizes = {path: 0 for path, _ in jax.tree.leaves_with_path(specs)}

    def count(array: StateArray, leaf: Any) -> None:
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            raise ValueError("its state holds a random key")
        if array.spec:
            if leaf.shape != array.spec.shape:
                raise ValueError("its state is not shaped like the weights")
            sizes[array.weight] += leaf.dtype.itemsize

    def step(rate: Any, weights: Tree) -> None:
        with _explaining("its state holds the first learning rate, and would never follow the schedule"):
            state = jax.vmap(lambda x: per_layer(transform(x), specs)[0](weights), out_axes=None)(rate[None])
        map_state(count, state, specs)
        with _explaining("it mixes weights, as a global norm does; optimizer.clip_norm is applied already"):
            per_layer(transform(rate), specs)[1](weights, state, weights)

    try:
        jax.eval_shape(step, 1.0, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.float32), specs))
    except Exception as error:  # the user's own code
        wanted = "an elementwise optax optimizer, such as `lambda rate: optax.lion(rate)`"
        raise UserError(f"optimizer.transform must give {wanted}: {error}") from None
    return tuple(sizes.values())


@contextmanager
def _explaining(meaning: str) -> Iterator[None]:
    """`vmap` fails where a result that must not vary along its axis does."""
    try:
        yield
    except ValueError as error:
        raise ValueError(meaning if "out_axes" in str(error) else error) from None
