"""Flash attention that skips what other documents hold.

cuDNN takes the documents as a [T, S] mask, which it reads for every head and which spares it no work. Here a
block of threads owns 64 places of one head, and visits only the tiles that their documents reach.

The backward pass is two kernels, one that owns queries and one that owns keys. Both work the weights out
again, but no sum is shared between blocks, so the results repeat bit for bit.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pangu_jax.kernels.hopper import tiles
from pangu_jax.kernels.hopper.softmax import RunningSoftmax, base_2_scale
from pangu_jax.kernels.hopper.tiles import PER_COLUMN, PER_ROW, Ref, filled, spread
from pangu_jax.kernels.xla.paged_attention import TILE_ROWS
from pangu_jax.kernels.xla.remat import ATTENTION_OUTPUT

SCORES = TILE_ROWS, TILE_ROWS
IN_FLIGHT = 2  # tiles being fetched or used


@jax.custom_vjp
def attend(q: Array, k: Array, v: Array, segments_BT: Array) -> Array:
    return _forward(q, k, v, segments_BT)[0]


def _forward(q: Array, k: Array, v: Array, segments_BT: Array) -> tuple[Array, Any]:
    out, log_total_BHT = checkpoint_name(_outputs(q, k, v, segments_BT), ATTENTION_OUTPUT)
    return out, (q, k, v, segments_BT, out, log_total_BHT)


@jax.jit
def _outputs(q: Array, k: Array, v: Array, segments_BT: Array) -> tuple[Array, Array]:
    return _launch(_output_kernel, 1, (q, _per_query(q)), q, k, v, reach_of(segments_BT)[0])


@jax.jit
def _backward(saved: Any, d_out: Array) -> tuple[Any, ...]:
    q, k, v, segments_BT, out, log_total_BHT = saved
    (first_BT, last_BT), both = reach_of(segments_BT), (q, k, v, d_out, log_total_BHT)
    dq, mean_BHT = _launch(_query_kernel, 3, (q, log_total_BHT), *both, out, first_BT)
    return dq, *_launch(_key_kernel, 2, (k, v), *both, mean_BHT, last_BT), None


attend.defvjp(_forward, _backward)


def _output_kernel(q: Ref, k: Ref, v: Ref, first: Ref, out: Ref, log_total: Ref, scratch: Any) -> None:
    (own_q,), own_log_total, arrived = scratch
    tiles.fetch([_own(q)], [own_q], arrived)

    def add_keys(mask: Callable[[Array], Array], k: Ref, v: Ref, sums: Any) -> Any:
        return sums.add(mask(*tiles.row_products((own_q, k))), v)

    results = _sweep(add_keys, [k, v], first, -1, arrived, RunningSoftmax.empty(own_q.shape)).finish()
    tiles.store(results, [own_q, own_log_total], [_own(out), _own(log_total)])


def _query_kernel(
    q: Ref, k: Ref, v: Ref, d_out: Ref, log_total: Ref, out: Ref, first: Ref, dq: Ref, mean: Ref, scratch: Any
) -> None:
    (own_q, own_d_out, own_out), own_mean, arrived = scratch
    tiles.fetch([_own(q), _own(d_out), _own(out)], [own_q, own_d_out, own_out], arrived)
    log_total_T = tiles.load(_own(log_total), PER_ROW, optimized=False)
    plgpu.barrier_wait(arrived)
    d_out_TK, out_TK = (tiles.load(x, tiles.TILE).astype(jnp.float32) for x in (own_d_out, own_out))
    mean_T = (d_out_TK * out_TK).sum(1)  # of the weights' gradient, under the weights

    def add_keys(mask: Callable[[Array], Array], k: Ref, v: Ref, dq_TK: Array) -> Array:
        scores_TS, d_weights_TS = tiles.row_products((own_q, k), (own_d_out, v))
        weights_TS = jnp.exp2(mask(scores_TS) * base_2_scale(q.shape[-1]) - spread(log_total_T, SCORES))
        return tiles.add_products((dq_TK, weights_TS * (d_weights_TS - spread(mean_T, SCORES)), k))[0]

    dq_TK = _sweep(add_keys, [k, v], first, -1, None, filled(own_q.shape, 0))
    tiles.store([dq_TK * q.shape[-1] ** -0.5, mean_T], [own_q, own_mean], [_own(dq), _own(mean)])


def _key_kernel(
    q: Ref, k: Ref, v: Ref, d_out: Ref, log_total: Ref, mean: Ref, last: Ref, dk: Ref, dv: Ref, scratch: Any
) -> None:
    (own_k, own_v), _, arrived = scratch
    tiles.fetch([_own(k), _own(v)], [own_k, own_v], arrived)

    def add_queries(mask: Any, q: Ref, d_out: Ref, log_total: Ref, mean: Ref, sums: Any) -> Any:
        scores_ST, d_weights_ST = tiles.row_products((own_k, q), (own_v, d_out))
        log_total_ST, mean_ST = (spread(tiles.load(x, PER_COLUMN), SCORES, 1) for x in (log_total, mean))
        weights_ST = jnp.exp2(mask(scores_ST) * base_2_scale(q.shape[-1]) - log_total_ST)
        d_scores_ST = weights_ST * (d_weights_ST - mean_ST)
        return tiles.add_products((sums[0], d_scores_ST, q), (sums[1], weights_ST, d_out))

    start = filled(own_k.shape, 0), filled(own_v.shape, 0)
    dk_SK, dv_SK = _sweep(add_queries, [q, d_out, log_total, mean], last, +1, arrived, start)
    tiles.store([dk_SK * q.shape[-1] ** -0.5, dv_SK], [own_k, own_v], [_own(dk), _own(dv)])


def _sweep(add: Any, arrays: Sequence[Ref], reach: Ref, direction: int, arrived: Ref, start: Any) -> Any:
    """Folds `add` over tiles, from this block's own to the furthest that one of its documents reaches.

    It waits for the block's own tiles only after it has asked for the first of the others.
    """
    row, tile = lax.axis_index("row"), lax.axis_index("tile")
    furthest = reach[row, tile * TILE_ROWS + (TILE_ROWS - 1 if direction > 0 else 0)]
    reach_N = tiles.load(reach.at[row, pl.ds(tile * TILE_ROWS, TILE_ROWS)], PER_ROW, optimized=False)

    def visit(indices: tuple[Array], *rest: Any) -> Any:
        (step,), corner = indices, (tile + direction * indices[0]) * TILE_ROWS
        if arrived is not None:
            pl.when(step == 0)(lambda: plgpu.barrier_wait(arrived))

        def mask(scores: Array) -> Array:
            own, other = (plgpu.broadcasted_iota(jnp.int32, SCORES, n, layout=tiles.TILE) for n in (0, 1))
            own, reached = own + (tile * TILE_ROWS - corner), spread(reach_N - corner, SCORES)
            low, high = (own, reached)[::direction]
            return jnp.where((low <= other) & (other <= high), scores, -jnp.inf)

        return add(mask, *rest)

    def spec(x: Ref) -> plgpu.BlockSpec:
        return tiles.block(
            (TILE_ROWS, *x.shape[1:]), x.dtype, lambda step: (tile + direction * step, 0)[: x.ndim]
        )

    arrays, steps = list(map(_own_head, arrays)), direction * (lax.div(furthest, TILE_ROWS) - tile) + 1
    specs = list(map(spec, arrays))
    return plgpu.emit_pipeline(
        visit, grid=(steps,), in_specs=specs, max_concurrent_steps=IN_FLIGHT, init_carry=start
    )(*arrays)


def _launch(kernel: Callable[..., None], own_tiles: int, results: Sequence[Any], *arrays: Array) -> Any:
    rows, length, heads, size = arrays[0].shape
    tile = tiles.shared((TILE_ROWS, size), arrays[0].dtype)
    return plgpu.kernel(
        kernel,
        out_type=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results),
        scratch_types=[
            ([tile] * own_tiles, plgpu.SMEM((TILE_ROWS,), jnp.float32), plgpu.Barrier(num_arrivals=own_tiles))
        ],
        grid=(rows, heads, length // TILE_ROWS),
        grid_names=("row", "head", "tile"),
        kernel_name=f"flash{kernel.__name__}",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(*arrays)


def _own_head(x: Ref) -> Ref:
    """Of [B, T, H, K] or [B, H, T]."""
    row, head = lax.axis_index("row"), lax.axis_index("head")
    return x.at[row, :, head] if x.ndim == 4 else x.at[row, head]


def _own(x: Ref) -> Ref:
    return _own_head(x).at[pl.ds(lax.axis_index("tile") * TILE_ROWS, TILE_ROWS)]


def reach_of(segments_BT: Array) -> tuple[Array, Array]:
    """The first and the last place of each token's document."""
    ahead_BTS = segments_BT[:, :, None] - segments_BT[:, None, :]
    return (ahead_BTS > 0).sum(-1), (ahead_BTS >= 0).sum(-1) - 1


def _per_query(q: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((q.shape[0], q.shape[2], q.shape[1]), jnp.float32)
