"""Data parallelism: a list of work is shared among the engines, one for each copy of the model."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from typing import Any

import numpy as np

from pangu_jax.inference.engine import Engine
from pangu_jax.inference.scoring import in_tree_order
from pangu_jax.runtime import compilation_cache


@compilation_cache()
def map_over(engines: list[Engine], method: Callable[..., list[Any]], items: Sequence[Any]) -> list[Any]:
    """Each item's result. Items whose `ids` start alike go to the same engine, for its prefix cache."""
    order, cancelled = in_tree_order([item.ids for item in items]), threading.Event()
    shares = [[items[n] for n in share] for share in np.array_split(order, len(engines))]
    if len(engines) == 1:
        done = method(engines[0], shares[0], cancelled)
    else:
        with ThreadPoolExecutor(len(engines)) as threads:
            try:
                done = [x for share in threads.map(method, engines, shares, repeat(cancelled)) for x in share]
            finally:
                cancelled.set()  # or Ctrl-C would wait for the whole batch
    return [done[place] for place in np.argsort(order)]
