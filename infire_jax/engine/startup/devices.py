"""The devices of this process, and their free memory."""

import contextlib
import logging
import os
import subprocess

import jax
import psutil

from infire_jax.engine.startup.budget import OUTSIDE_XLA, reserve_of
from infire_jax.errors import ConfigError
from infire_jax.threads import follow_quota
from unweight.cgroups import memory_left

logger = logging.getLogger("infire_jax")

SHARE_SETTINGS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")  # JAX refuses both at once
BLIND_SHARE = 0.92  # of a card of unknown size, for XLA


def find_devices(cpu_devices: int | None) -> list[jax.Device]:
    follow_quota()
    if cpu_devices is None:
        if not any(name in os.environ for name in SHARE_SETTINGS):
            os.environ[SHARE_SETTINGS[0]] = str(xla_share())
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


def card_sizes() -> list[tuple[int, int]]:
    """The bytes of each NVIDIA card, and those that CUDA sees of it. XLA tells only once it has started."""
    query = ["nvidia-smi", "--query-gpu=memory.total,memory.reserved", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(
            query, capture_output=True, text=True, check=True, timeout=30
        ).stdout.splitlines()
        sizes = [[int(value) * 2**20 for value in line.split(",")] for line in lines]
        return [(total, total - reserved) for total, reserved in sizes]
    except (OSError, ValueError, subprocess.SubprocessError):
        return []


def xla_share() -> float:
    """XLA's share of a card: all but `OUTSIDE_XLA`, where JAX would take 75%. It holds for all cards."""
    return min(((total - OUTSIDE_XLA) / seen for total, seen in card_sizes()), default=BLIND_SHARE)


def report_share(device: jax.Device) -> None:
    """Warn if a card holds less than `infire plan` counts on."""
    if not (stats := device.memory_stats()) or device.platform == "cpu":
        return
    limit, smallest = stats["bytes_limit"], min(card_sizes(), default=None)
    if smallest is None:
        logger.warning("nvidia-smi does not tell the card's size, so XLA may not have all that it could")
    elif limit < 0.99 * (smallest[0] - OUTSIDE_XLA):
        logger.warning(
            "XLA has only %.1f GiB of a card of %.1f, since %s is set or JAX started before the engine",
            *(limit / 2**30, smallest[0] / 2**30, SHARE_SETTINGS[0]),
        )


def room_on(device: jax.Device) -> int:
    """The bytes that a device has left for further weights and the KV cache."""
    if device.platform == "cpu" or not (stats := device.memory_stats()):
        return free_memory(device)
    card = stats["bytes_limit"] + OUTSIDE_XLA
    return card - reserve_of(card) - stats["bytes_in_use"]


def free_memory(device: jax.Device) -> int:
    """A device's free bytes. CPU devices all report the same memory, which they share."""
    if stats := device.memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    free, left = psutil.virtual_memory().available, memory_left(psutil.Process().memory_info().rss)
    return free if left is None else min(free, left)
