"""The devices of this process, their free memory, and the compile cache."""

import contextlib
import os
from pathlib import Path

import jax
import psutil
from jax.experimental.compilation_cache import compilation_cache

from infire_jax.errors import ConfigError

GPU_SHARE = 0.92  # of a card, for XLA. JAX would take 75%; NCCL and the CUDA context need the rest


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


def find_devices(cpu_devices: int | None) -> list[jax.Device]:
    if cpu_devices is None:
        if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # the same setting; JAX refuses both at once
            os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_SHARE))
        return jax.devices()
    with contextlib.suppress(RuntimeError):  # too late once JAX has started; it may have enough anyway
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    devices = jax.devices("cpu")
    if len(devices) < cpu_devices:
        raise ConfigError(
            f"cpu_devices is {cpu_devices}, but JAX has already started with {len(devices)};"
            f" set JAX_NUM_CPU_DEVICES={cpu_devices} or create the engine before anything else uses JAX"
        )
    return devices


def free_memory(device: jax.Device) -> int:
    """CPU devices all report the same memory, which they share."""
    if stats := device.memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or a limit of "max"
        free = min(
            free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss
        )
    return free
