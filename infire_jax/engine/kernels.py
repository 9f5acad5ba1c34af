"""Chooses the kernels for a model and its devices. A slower path says so."""

import logging
from collections.abc import Callable, Collection

import jax

import unweight
from infire_jax.engine.config import EngineConfig
from infire_jax.errors import ConfigError
from infire_jax.layers.attention import cpu
from infire_jax.layers.attention.layer import KVShape
from infire_jax.layers.attention.paged import PagedAttention
from infire_jax.models import Decoder
from unweight.backend import Backend
from unweight.cpu import Cpu, cores

log = logging.getLogger("infire_jax")


def choose_matmul(config: EngineConfig, devices: Collection[jax.Device]) -> Backend:
    """`devices` are those of this process that the engine uses."""
    threads = config.cpu_threads or max(1, cores() // len(devices))
    try:
        return unweight.backend_for(next(iter(devices)), config.kernels, threads)
    except ValueError as error:
        raise ConfigError(str(error)) from None


def settle_kernels(
    config: EngineConfig,
    matmul: Backend,
    devices: Collection[jax.Device],
    shapes: Callable[[Backend], Decoder],
) -> tuple[Backend, PagedAttention]:
    """The kernels to load the model for. `shapes` gives the whole model, with no data, for a back end."""
    return matmul, choose_attention(matmul, {block.attention.kv_shape for block in shapes(matmul).blocks})


def choose_attention(matmul: Backend, shapes: Collection[KVShape]) -> PagedAttention:
    """The kernel that goes with the matmul's."""
    obstacle = None
    if isinstance(matmul, Cpu) and not (obstacle := cpu.unsupported()):
        return cpu.CpuAttention(path=matmul.path, threads=matmul.threads)
    if matmul.name == "hopper":
        from infire_jax.layers.attention.hopper import HopperAttention  # Pallas takes a while to import

        obstacles = (HopperAttention.unsupported(kv.head_dim, kv.group, kv.dtype) for kv in shapes)
        if not (obstacle := next(filter(None, obstacles), None)):
            return HopperAttention(interpret=matmul.interpret)  # type: ignore[attr-defined]
    if obstacle:
        log.warning("attention is on the slow path, in plain XLA: %s", obstacle)
    return PagedAttention()
