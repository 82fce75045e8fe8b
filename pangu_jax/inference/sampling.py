"""From logits to tokens and log-probabilities, on the device."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from input_pipeline.io.errors import UserError
from pangu_jax.inference.batch import padded, resolved
from pangu_jax.inference.request import MAX_LOGPROBS, Settings, Token

BLOCK = 128  # ids; a draw picks a block and then an id in it
NO_KNOBS = 0, 0, 0, 0, 1, 1, 0, 0  # of a row that only pads


class Draw(NamedTuple):
    """One stream's turn."""

    row: int
    settings: Settings
    history: np.ndarray  # the prompt, then the answer so far
    prompt_length: int
    random: np.random.Generator


class Drawn(NamedTuple):
    """Tokens on their way to the host."""

    ids: Any
    logprobs: Any
    likeliest: Any  # for each row of the logits, if any draw asked
    asked: list[tuple[int, int]]  # each draw's row, and how many of the likeliest it wants

    def tokens(self, draws: Sequence[int]) -> list[Token]:
        ids, logprobs = np.asarray(self.ids)[draws], _finite(np.asarray(self.logprobs)[draws])
        tokens = list(map(Token, ids.tolist(), logprobs.tolist()))
        if self.likeliest:
            top_logprobs, top_ids = map(np.asarray, self.likeliest)
            for n, (row, count) in enumerate(self.asked[draw] for draw in draws):
                pairs = zip(top_ids[row, :count].tolist(), top_logprobs[row, :count].tolist(), strict=True)
                tokens[n] = tokens[n]._replace(likeliest=tuple(pairs))
        return tokens


def sample(
    logits_WV: Array, draws: Sequence[Draw], earlier_D: Array, rows: int, choices: int, seq_len: int
) -> Drawn:
    """A token below `choices` for each draw. `rows` and `seq_len` fix the compiled shapes.

    Stand-ins in a history refer to `earlier_D`, and the new ids are padded to its length.
    """
    packed = np.zeros((rows, len(NO_KNOBS) + seq_len + noise_width(choices)), np.float32)  # one transfer
    knobs_W8, history_WT, noise = _unpacked(packed, choices)
    knobs_W8[:], history_WT[:] = NO_KNOBS, choices
    for n, (row, s, history, prompt_length, random) in enumerate(draws):
        penalties = s.repetition_penalty, s.presence_penalty, s.frequency_penalty
        knobs_W8[n] = row, prompt_length, s.temperature, min(s.top_k, choices), s.top_p, *penalties
        history_WT[n, : len(history)] = history
        if s.temperature:  # each stream has its own noise, so its neighbours cannot change its answer
            noise[n] = random.gumbel(size=noise.shape[1])
    results = _sample(logits_WV, packed, earlier_D, choices)
    drawn = _drawn(logits_WV, [(draw.row, draw.settings.logprobs) for draw in draws], *results)
    return jax.copy_to_host_async(drawn)


def look_up(logits_WV: Array, rows: Sequence[int], ids: Sequence[int], likeliest: int) -> list[Token]:
    """Given tokens, as `sample` would report them."""
    asked = [(row, likeliest) for row in rows]
    return _drawn(logits_WV, asked, ids, logprobs_of(logits_WV, rows, ids)).tokens(range(len(ids)))


def logprobs_of(logits_WV: Array, rows: Any, ids: Any) -> np.ndarray:
    size, parts = 2 * len(logits_WV), [np.zeros(0, np.float32)]
    for start in range(0, len(rows), size):
        parts.append(_logprobs(logits_WV, *(padded(x[start : start + size], size) for x in (rows, ids))))
    return _finite(np.concatenate(parts)[: len(rows)])


def _drawn(logits_WV: Array, asked: list[tuple[int, int]], ids: Any, logprobs: Any) -> Drawn:
    return Drawn(ids, logprobs, any(count for _, count in asked) and _likeliest(logits_WV), asked)


def _finite(logprobs: np.ndarray) -> np.ndarray:
    if not np.isfinite(logprobs).all():
        raise UserError(
            "the model's logits are not finite: its weights are damaged, or its training diverged"
        )
    return logprobs


@jax.jit
def _logprobs(logits_WV: Array, rows: Array, ids: Array) -> Array:
    return logits_WV[rows, ids] - jax.nn.logsumexp(logits_WV, -1)[rows]


@jax.jit
def _likeliest(logits_WV: Array) -> tuple[Array, Array]:
    return lax.top_k(jax.nn.log_softmax(logits_WV), min(MAX_LOGPROBS, logits_WV.shape[1]))


def noise_width(choices: int) -> int:
    return BLOCK + -(-choices // BLOCK)


def _unpacked(packed: Any, choices: int) -> tuple[Any, Any, Any]:
    """Each draw's knobs, history and noise."""
    knobs, noise = len(NO_KNOBS), -noise_width(choices)
    return packed[:, :knobs], packed[:, knobs:noise], packed[:, noise:]


@partial(jax.jit, static_argnums=3)
def _sample(logits_WV: Array, packed: Array, earlier_D: Array, choices: int) -> tuple[Array, Array]:
    knobs_W8, history_WT, noise = _unpacked(packed, choices)
    row, prompt_length, temperature, top_k, top_p, repetition, presence, frequency = knobs_W8.T[..., None]
    logits_WV, rows = logits_WV[row[:, 0].astype(jnp.int32)], jnp.arange(len(row))

    def penalize(x_WV: Array) -> Array:
        def count(weights_WT: Any) -> Array:
            ids_WT = resolved(history_WT.astype(jnp.int32), earlier_D)
            return jnp.zeros_like(x_WV).at[rows[:, None], ids_WT].add(weights_WT, mode="drop")

        answered_WV = count(1.0 * (jnp.arange(history_WT.shape[1]) >= prompt_length))
        x_WV = jnp.where(count(1.0) > 0, jnp.where(x_WV > 0, x_WV / repetition, x_WV * repetition), x_WV)
        return x_WV - presence * (answered_WV > 0) - frequency * answered_WV

    def keep_top_k(odds_WV: Array) -> Array:
        return _keep_largest(odds_WV, jnp.ones_like(odds_WV), jnp.where(top_k > 0, top_k, jnp.inf))

    def keep_top_p(odds_WV: Array) -> Array:
        needed = jnp.maximum(top_p * odds_WV.sum(-1, keepdims=True), 1)
        return _keep_largest(odds_WV, odds_WV, jnp.where(top_p < 1, needed, jnp.inf))

    def draw(x_WV: Array) -> Array:
        odds_WV = jnp.exp((x_WV - x_WV.max(-1, keepdims=True)) / jnp.maximum(temperature, 1e-6))
        odds_WV = _when(top_p < 1, keep_top_p, _when(top_k > 0, keep_top_k, odds_WV))
        # The Gumbel-max trick twice over: as exact as once, with a small fraction of the noise.
        blocks = jnp.pad(odds_WV, [(0, 0), (0, -choices % BLOCK)]).reshape(len(rows), -1, BLOCK)
        block_W = (jnp.log(blocks.sum(-1)) + noise[:, BLOCK:]).argmax(-1)
        return block_W * BLOCK + (jnp.log(blocks[rows, block_W]) + noise[:, :BLOCK]).argmax(-1)

    x_WV = _when((repetition != 1) | (presence != 0) | (frequency != 0), penalize, logits_WV[:, :choices])
    best_W = x_WV.argmax(-1)
    ids_W = _when(temperature > 0, lambda _: jnp.where(temperature[:, 0] > 0, draw(x_WV), best_W), best_W)
    return jnp.resize(ids_W, earlier_D.shape), _logprobs(logits_WV, rows, ids_W)


def _when(needed: Array, change: Any, x: Array) -> Array:
    """Skips work that no row needs."""
    return lax.cond(needed.any(), change, lambda x: x, x)


def _keep_largest(odds_WV: Array, weights_WV: Array, needed_W1: Array) -> Array:
    """Zeroes all but the fewest largest odds whose weights reach `needed`. Ties stay together.

    Floats that are not negative are ordered as their bits are, so the cut is found bit by bit, with no sort.
    """
    bits_WV = lax.bitcast_convert_type(odds_WV, jnp.int32)

    def try_bit(n: Array, cut_W1: Array) -> Array:
        higher_W1 = cut_W1 | 1 << 29 - n  # odds are at most 1, so the top two bits are clear
        reached_W1 = jnp.where(bits_WV >= higher_W1, weights_WV, 0).sum(-1, keepdims=True) >= needed_W1
        return jnp.where(reached_W1, higher_W1, cut_W1)

    # With a loop anywhere in it, a GPU would ask the host which way each `_when` goes.
    unroll = jax.default_backend() == "gpu"
    cut_W1 = lax.fori_loop(0, 30, try_bit, jnp.zeros(needed_W1.shape, jnp.int32), unroll=unroll)
    return jnp.where(bits_WV >= cut_W1, odds_WV, 0)
