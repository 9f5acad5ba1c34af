"""Where compiled programs are kept between runs."""

import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "infire-jax")


def use_compile_cache() -> None:
    """Keep compiled programs on disk, unless the user has chosen a cache of their own."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()  # JAX decides at its first compile, which may be past


def shun_compile_cache() -> None:
    """For hosts that share a stage. Only rank 0 would write the cache, and to gloo a program that was read
    from it is another than the same one freshly compiled."""
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
