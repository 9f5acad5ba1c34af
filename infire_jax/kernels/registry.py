"""The kernel registry: what runs an op on a weight format and a device. A slower choice logs its reason."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax

import unweight
from infire_jax.contracts.options import KernelOptions
from infire_jax.errors import ConfigError
from infire_jax.kernels.attention import cpu
from infire_jax.kernels.attention.paged import KVShape, PagedAttention
from infire_jax.kernels.cache_op import CacheOp
from infire_jax.kernels.checks import (
    check_add_norm,
    check_grouped_matmul,
    check_lookup,
    check_matmul,
    check_rounded_matmul,
)
from infire_jax.kernels.workload import MatmulShape, OpName
from unweight.backend import Backend
from unweight.choice import warn_once
from unweight.cpu import cores
from unweight.packed import Layout

logger = logging.getLogger("infire_jax")


@dataclasses.dataclass(frozen=True)
class Op:
    """An operation on resident weights."""

    check: Callable[[Backend, MatmulShape, Sequence[jax.Device]], None]
    has_kernel: Callable[[Backend, Layout, jax.Device], bool]  # or else it is left to XLA, and not checked
    tunable: bool = False


def add_norm_for(backend: Backend, hidden: int) -> Callable[..., Any] | None:
    """The kernel that adds a layer's output and normalises the sum, if there is one. Else XLA takes three."""
    if backend.name != "hopper":
        return None
    from infire_jax.kernels import add_norm  # Pallas takes a while to import

    interpret = getattr(backend, "interpret", False)
    return functools.partial(add_norm.add_norm, interpret=interpret) if add_norm.supports(hidden) else None


OPS: dict[OpName, Op] = {
    "matmul": Op(check_matmul, lambda backend, layout, _: backend.has_kernel(layout), tunable=True),
    # A CPU back end's lookup is the reference's, unless it has its own, and takes long to compile.
    "lookup": Op(
        check_lookup,
        lambda backend, _, device: device.platform != "cpu" or type(backend).lookup is not Backend.lookup,
    ),
    "grouped matmul": Op(check_grouped_matmul, lambda backend, layout, _: backend.has_grouped_kernel(layout)),
    "rounded matmul": Op(
        check_rounded_matmul, lambda backend, layout, _: backend.fused and backend.has_kernel(layout)
    ),
    "add and norm": Op(functools.partial(check_add_norm, add_norm_for), lambda backend, *_: backend.fused),
}


def choose_matmul(config: KernelOptions, devices: Collection[jax.Device]) -> Backend:
    """The back end that `--kernels` asks for, on the devices of this process that the engine uses."""
    threads = config.cpu_threads or max(1, cores() // len(devices))
    try:
        return unweight.backend_for(next(iter(devices)), config.kernels, threads)
    except ValueError as error:
        raise ConfigError(str(error)) from None


def kernel_for(matmul: MatmulShape, backend: Backend) -> Backend:
    """The back end that runs an op: the given one if it reads the format's layout, and else the reference."""
    if backend.reads(matmul.layout):
        return backend
    warn_once(
        f"the {matmul.op} of {matmul.format.name} weights is on the slow path, which rebuilds them in plain"
        f" XLA: the {backend.name} back end has no kernel for that format"
    )
    return backend.reference


def on_kernels(matmuls: Iterable[MatmulShape], backend: Backend, device: jax.Device) -> list[MatmulShape]:
    """The ops that the back end runs with kernels of its own."""
    read = (each for each in matmuls if backend.reads(each.layout))
    return [each for each in read if OPS[each.op].has_kernel(backend, each.layout, device)]


def _cpu_attention(matmul: Any, shapes: Collection[KVShape], rank: int | None) -> PagedAttention | str:
    return cpu.unsupported() or cpu.CpuAttention(path=matmul.path, threads=matmul.threads, rank=rank)


def _hopper_attention(matmul: Any, shapes: Collection[KVShape], rank: int | None) -> PagedAttention | str:
    from infire_jax.kernels.attention.hopper import HopperAttention  # Pallas takes a while to import

    obstacles = (
        HopperAttention.unsupported(kv.head_dim, kv.group, kv.dtype, rank, kv.sinks) for kv in shapes
    )
    return next(filter(None, obstacles), None) or HopperAttention(interpret=matmul.interpret, rank=rank)


def _choose(name: str, matmul: Backend, choices: Mapping[str, Callable[..., Any]], *arguments: Any) -> Any:
    """The kernel that goes with a back end, or else None, with a warning unless that is the reference.

    `choices` are by the first word of a back end's name. Each returns its kernel, or why that cannot run.
    """
    choose = choices.get(matmul.name.partition("-")[0])
    chosen = choose(matmul, *arguments) if choose else f"the {matmul.name} back end has no kernel for it"
    if not isinstance(chosen, str):
        return chosen
    if type(matmul) is not Backend:
        logger.warning("%s is on the slow path, in plain XLA: %s", name, chosen)
    return None


def choose_attention(
    matmul: Backend, shapes: Collection[KVShape], ops: Iterable[CacheOp[Any]] = ()
) -> PagedAttention:
    """The attention kernel that goes with a back end, with those of the other `ops` on its pool.

    All layers are latent, with one rank, or none is.
    """
    rank, choices = (
        next((kv.rank for kv in shapes), None),
        {"cpu": _cpu_attention, "hopper": _hopper_attention},
    )
    attention = _choose("attention", matmul, choices, shapes, rank) or PagedAttention(rank=rank)
    return dataclasses.replace(attention, op_kernels=tuple(choose_ops(matmul, attention, ops).items()))


def choose_ops(
    matmul: Backend, attention: PagedAttention, ops: Iterable[CacheOp[Any]]
) -> dict[CacheOp[Any], Any]:
    """The kernel of each op that goes with a back end, on the pool that `attention` lays out."""
    return {
        op: _choose(op.name, matmul, {"cpu": op.on_cpu, "hopper": op.on_hopper}, attention)
        or op.reference(attention)
        for op in dict.fromkeys(ops)
    }
