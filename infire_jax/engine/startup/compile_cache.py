"""Where compiled programs are kept between runs."""

import logging
from typing import Any

import jax
from jax._src import compilation_cache as entries
from jax.experimental.compilation_cache import compilation_cache

from infire_jax.contracts.options import cache_folder

logger = logging.getLogger("infire_jax")

_read_entry = entries.get_executable_and_time


def use_compile_cache() -> None:
    """Keep compiled programs on disk, unless the user has chosen a cache of their own."""
    entries.get_executable_and_time = _read_or_remove
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()  # JAX decides at its first compile, which may be past


def _read_or_remove(cache_key: str, *arguments: Any, **keywords: Any) -> tuple[Any, int | None]:
    """Read a cache entry, or remove a damaged one: JAX never overwrites it, so it would stay for ever."""
    try:
        return _read_entry(cache_key, *arguments, **keywords)
    except Exception as error:
        cache: Any = entries._cache
        if cache is None:
            raise
        (cache.path / f"{cache_key}-cache").unlink(missing_ok=True)
        logger.warning("compiling again, since an entry of the compile cache cannot be read: %s", error)
        return None, None


def shun_compile_cache() -> None:
    """Turn the compile cache off, for hosts that share a stage.

    Only rank 0 would write it, and gloo tells a cached program from the same one freshly compiled.
    """
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
