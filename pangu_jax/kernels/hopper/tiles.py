"""What every kernel here does with a tile: fetch it, multiply it on the tensor cores, and store it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

Ref = Any  # to the card's memory, or to the shared memory of one block of threads

TILE = plgpu.Layout.WGMMA  # how the tensor cores' results lie in the threads' registers
PER_ROW, PER_COLUMN = TILE.reduce(1), TILE.reduce(0)


def shared(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Room in shared memory for tiles that the tensor cores read."""
    return plgpu.SMEM(shape, dtype, transforms=_swizzled(shape, dtype))


def block(shape: tuple[int, ...], dtype: DTypeLike, where: Callable[..., Any]) -> plgpu.BlockSpec:
    """The same, for the tiles that a pipeline fetches."""
    return plgpu.BlockSpec(shape, where, transforms=_swizzled(shape, dtype))


def fetch(sources: Sequence[Ref], targets: Sequence[Ref], barrier: Ref) -> None:
    """Starts the copies. The barrier opens when all have arrived."""
    for source, target in zip(sources, targets, strict=True):
        plgpu.copy_gmem_to_smem(source, target, barrier)


def load(source: Ref, layout: Any, **options: bool) -> Array:
    """Into registers. From the card's memory, and not from shared memory, it needs `optimized=False`."""
    return plgpu.load(source, layout=layout, **options)  # type: ignore[call-arg]  # typed for jax 0.10


def store(values: Sequence[Array], buffers: Sequence[Ref], targets: Sequence[Ref]) -> None:
    """From registers to the card's memory, by way of `buffers` in shared memory."""
    for value, buffer in zip(values, buffers, strict=True):
        buffer[...] = value.astype(buffer.dtype)
    plgpu.commit_smem()
    for buffer, target in zip(buffers, targets, strict=True):
        plgpu.copy_smem_to_gmem(buffer, target)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def row_products(*pairs: tuple[Ref, Ref]) -> list[Array]:
    """a @ b.T for each pair. They are all started before any is waited for."""

    def multiply(*sums: Ref) -> list[Array]:
        for total, (a, b) in zip(sums, pairs, strict=True):
            plgpu.wgmma(total, a, b.transpose((1, 0)))
        return [total[...] for total in sums]

    return pl.run_scoped(multiply, *(plgpu.ACC((a.shape[0], b.shape[0]), jnp.float32) for a, b in pairs))


def add_products(*terms: tuple[Array, Array, Ref]) -> tuple[Array, ...]:
    """total + a @ b for each term."""

    def multiply(sums: Sequence[Ref]) -> None:
        for total, a, (_, _, b) in zip(sums, narrow, terms, strict=True):
            plgpu.wgmma(total, a, b)

    narrow = [a.astype(b.dtype) for _, a, b in terms]
    return pl.run_state(multiply)(tuple(plgpu.ACC.init(total) for total, _, _ in terms))


def filled(shape: tuple[int, ...], value: float) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), TILE if len(shape) == 2 else PER_ROW)


def spread(vector: Array, shape: tuple[int, ...], axis: int = 0) -> Array:
    """One number for each row, or with `axis=1` for each column, as a whole tile."""
    return lax.broadcast_in_dim(vector, shape, [axis])


def _swizzled(shape: tuple[int, ...], dtype: DTypeLike) -> tuple[Any, ...]:
    """An order of a tile's numbers in which threads do not queue at one bank of the memory."""
    if len(shape) == 1:
        return ()
    size = jnp.dtype(dtype).itemsize
    swizzle = plgpu.find_swizzle(8 * size * shape[-1])
    return plgpu.TilingTransform((8, swizzle // size)), plgpu.SwizzleTransform(swizzle)
