"""A small model must give JAX's log-probabilities on this chip, before the real one may answer."""

import dataclasses
from pathlib import Path

import numpy as np

from .. import folder
from ..data import reading
from ..errors import RunnerError
from ..shape import ModelShape
from .decoder import Decoder
from .plan import InferencePlan

TOLERANCES = {"float32": 1e-3, "float16": 3e-2}


def self_check(export: Path, plan: InferencePlan, dtype: str) -> None:
    """One slot is prefilled, in several chunks, and the other is decoded token by token."""
    with reading(export / folder.INFERENCE_CHECK) as path, np.load(path) as file:
        stored = dict(file)
    model = ModelShape(**{field.name: stored[field.name].item() for field in dataclasses.fields(ModelShape)})
    small, ids = dataclasses.replace(plan, model=model), stored["ids"].tolist()
    decoder = Decoder(small, slots=2, dtype=dtype, chunk=model.seq_len // 2)
    decoder.load(stored.__getitem__)
    prefilled = decoder.prefill(1, ids)
    logits = np.array([decoder.decode([token, ids[0]], [n, 0])[0] for n, token in enumerate(ids[:-1])])
    decoded = logits[np.arange(len(logits)), ids[1:]] - np.logaddexp.reduce(logits, -1)
    for name, logprobs in {"prefill": prefilled, "decoding": decoded}.items():
        if not (gap := np.abs(logprobs - stored["logprobs"]).max()) <= TOLERANCES[dtype]:
            raise RunnerError(
                f"self-check failed: in {dtype} {name}, a log-probability is {gap:.2g} from JAX's "
                f"(more than {TOLERANCES[dtype]})"
            )
