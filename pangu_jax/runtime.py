"""Process-wide settings that every command which compiles wants."""

import jax

from input_pipeline.io.storage import cache_folder


def use_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless the user has told JAX where already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
