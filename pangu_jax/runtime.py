"""JAX's process-wide settings. A command keeps them; a call from Python puts back what it found."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from input_pipeline.io.errors import UserError
from input_pipeline.io.storage import cache_folder
from pangu_jax.planning import MEMORY_SHARE_VARIABLES, claim_gpu_memory

GPU_MEMORY_SHARE = 0.95  # JAX's own three quarters would leave out the 13B model on a 16 GiB card
CACHE_DIR, CACHE_THRESHOLD = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"


@contextmanager
def jax_option(name: str, value: object) -> Iterator[None]:
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


def use_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless the user has told JAX where already."""
    if getattr(jax.config, CACHE_DIR) is None:
        jax.config.update(CACHE_DIR, str(cache_folder() / "compiled"))
        jax.config.update(CACHE_THRESHOLD, 0.1)


@contextmanager
def compilation_cache() -> Iterator[None]:
    """`use_compilation_cache` for one block."""
    folder, threshold = getattr(jax.config, CACHE_DIR), getattr(jax.config, CACHE_THRESHOLD)
    try:
        use_compilation_cache()
        yield
    finally:
        if folder is None:
            jax.config.update(CACHE_THRESHOLD, threshold)
            jax.config.update(CACHE_DIR, None)
            reset_cache()


def start_jax_for_inference() -> None:
    """JAX reads these settings once, as it finds its devices, so they need not stay set."""
    refuse_fork()
    had_share = os.getenv(MEMORY_SHARE_VARIABLES[0])
    try:
        claim_gpu_memory(GPU_MEMORY_SHARE)
        # Every step's result is needed at once, so on a CPU a hand-over to another thread only costs time.
        with jax_option("jax_cpu_enable_async_dispatch", False):
            jax.local_devices()
    finally:
        if not had_share:
            os.environ.pop(MEMORY_SHARE_VARIABLES[0], None)


def refuse_fork() -> None:
    """A forked process inherits JAX without its threads, and would wait for them for ever."""
    if os.getpid() != _first_process():
        raise UserError(
            "JAX cannot run in a process that was forked after a model was loaded or trained. Give "
            "`generate` or `score` a list, or share the model among threads; or take the pool from "
            'multiprocessing.get_context("spawn"), and load the model in each worker'
        )


@cache
def _first_process() -> int:
    return os.getpid()
