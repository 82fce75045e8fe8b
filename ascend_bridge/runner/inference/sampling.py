"""From logits to a token, on the host."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import RunnerError


@dataclass(frozen=True, kw_only=True)
class Settings:
    """They mean what they do in JAX's `generate`."""

    max_tokens: int = 128
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, low, high in (
            ("max_tokens", 0, 2**31),
            ("temperature", 0, 100),
            ("top_k", -1, 2**31),
            ("top_p", 0, 1),
            ("repetition_penalty", 0.01, 100),
        ):
            if not low <= getattr(self, name) <= high:
                raise RunnerError(f"--{name} must be from {low} to {high}, not {getattr(self, name)}")


def probabilities(logits_V: np.ndarray, history: Sequence[int], settings: Settings) -> np.ndarray:
    """After the penalty, the temperature, top-k and top-p, in that order. Ties stay together."""
    logits_V, penalty = logits_V.astype(np.float64), settings.repetition_penalty
    seen = [token for token in history if token < len(logits_V)]
    logits_V[seen] *= np.where(logits_V[seen] > 0, 1 / penalty, penalty)
    if not settings.temperature:
        return (np.arange(len(logits_V)) == logits_V.argmax()).astype(np.float64)
    odds_V = np.exp((logits_V - logits_V.max()) / max(settings.temperature, 1e-6))
    if 0 < settings.top_k < len(odds_V):
        odds_V[odds_V < np.partition(odds_V, -settings.top_k)[-settings.top_k]] = 0
    if settings.top_p < 1:
        descending_V = np.sort(odds_V)[::-1]
        totals_V = descending_V.cumsum()
        odds_V[odds_V < descending_V[totals_V.searchsorted(settings.top_p * totals_V[-1])]] = 0
    return odds_V / odds_V.sum()
