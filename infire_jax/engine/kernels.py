"""Chooses the kernels for a model and its devices, and checks them there. A slower path says so."""

import functools
import logging
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import as_completed
from typing import Any, TypeAlias

import jax

import unweight
from infire_jax.checks import (
    KernelFault,
    abridge,
    check_attention,
    check_grouped_matmul,
    check_lookup,
    check_matmul,
)
from infire_jax.checks.launch import workers_for
from infire_jax.engine import usage
from infire_jax.engine.config import EngineConfig
from infire_jax.errors import ConfigError
from infire_jax.layers import repeatable
from infire_jax.layers.attention import cpu
from infire_jax.layers.attention.layer import KVShape
from infire_jax.layers.attention.paged import PagedAttention
from infire_jax.models import Decoder
from infire_jax.progress import progress
from infire_jax.tuning import cache
from unweight.backend import Backend
from unweight.cpu import Cpu, cores

logger = logging.getLogger("infire_jax")

Devices: TypeAlias = tuple[jax.Device, ...]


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
    """The kernels to load the model for: tuned, and checked on `devices`, which are this process's.

    `shapes` gives the whole model, with no data, for a back end. The checks have fixed inputs and are
    remembered, so equal calls give equal kernels.
    """
    whole, local = shapes(matmul), tuple(sorted(set(devices), key=lambda device: device.id))
    kv_shapes = dict.fromkeys(block.attention.kv_shape for block in whole.blocks)
    attention = choose_attention(matmul, kv_shapes)
    if not local or type(matmul) is Backend:
        return matmul, attention
    if local[0].platform == "cpu":  # virtual devices are all the same processor
        local = local[:1]
    if type(attention) is not PagedAttention:
        jobs = [(check_attention, attention, shape) for shape in kv_shapes]
        if fault := first_fault(jobs, matmul, local):
            give_up(config, fault, "attention is on the slow path, in plain XLA")
            attention = PagedAttention(rank=attention.rank)
    return settle_matmul(config, matmul, local, whole), attention


def settle_matmul(config: EngineConfig, matmul: Backend, devices: Devices, whole: Decoder) -> Backend:
    """The first that passes of the tuned kernels, the untuned ones, and plain XLA."""
    uses, on_cpu = usage.matmuls(config, whole), devices[0].platform == "cpu"
    usage.report(usage.Survey(matmul, devices[0], uses))
    if isinstance(matmul, Cpu) and (obstacle := repeatable.unsupported()):
        logger.warning("norms are in plain XLA, so a token's bits may depend on its batch: %s", obstacle)
    # A CPU back end's lookup is the reference's, unless it has its own, and takes long to compile.
    lookups = [] if on_cpu and type(matmul).lookup is Backend.lookup else usage.lookups(whole)

    def fault_of(backend: Backend) -> str | None:
        jobs: list[tuple[Any, Any]] = [(check_matmul, use) for use in uses]
        jobs += [(check_lookup, use) for use in lookups]
        jobs += [(check_grouped_matmul, use) for use in usage.grouped_matmuls(config, whole)]
        sized = [(check, *(abridge(backend, use) if on_cpu else (backend, use))) for check, use in jobs]
        return first_fault(sized, backend, devices)

    path = cache.path_for(matmul, devices[0], config.weights)
    if (tuned := cache.apply(path, matmul, {use.shape for use in uses})) != matmul:
        if not (fault := fault_of(tuned)):
            logger.info("using %d tuned choices from %s", len(tuned.tuned - matmul.tuned), path)
            return tuned
        logger.warning("ignoring the tuning in %s, since %s", path, fault)
    if not (fault := fault_of(matmul)):
        return matmul
    give_up(config, fault, "on the slow path, which keeps weights compressed and rebuilds them in plain XLA")
    reference = Backend(coded=matmul.coded, int4=matmul.int4)
    # A GPU's kernels share their encoder and their lookup with the slow path.
    if fault := first_fault([(check_lookup, reference, use) for use in lookups], reference, devices):
        raise ConfigError(f"the slow path fails too: {fault}; try --weights dense")
    return reference


def give_up(config: EngineConfig, fault: str, instead: str) -> None:
    """Kernels that were asked for by name are not replaced."""
    if config.kernels != "auto":
        raise ConfigError(f"the start-up check failed: {fault}; --kernels auto would go on in plain XLA")
    logger.warning("the start-up check failed: %s; %s", fault, instead)


def first_fault(jobs: Sequence[tuple[Any, ...]], backend: Backend, devices: Devices) -> str | None:
    """A job is a check and its arguments, but for the devices."""
    jobs = list(dict.fromkeys(jobs))
    workers = workers_for(backend)
    try:
        started = [workers.submit(remembered_fault, *job, devices) for job in jobs]
        with progress("checking", len(jobs), "kernel") as bar:
            for job in as_completed(started):
                job.result()
                bar.update()
    finally:
        workers.shutdown(wait=False, cancel_futures=True)  # the others may be stuck on a device that hangs
    return next(filter(None, [job.result() for job in started]), None)


@functools.cache
def remembered_fault(check: Callable[..., None], *arguments: Any) -> str | None:
    try:
        check(*arguments)
    except KernelFault as fault:
        return str(fault)
    return None


def choose_attention(matmul: Backend, shapes: Collection[KVShape]) -> PagedAttention:
    """The kernel that goes with the matmul's. A model's layers are all latent, with one rank, or none is."""
    obstacle, rank = None, next((kv.rank for kv in shapes), None)
    if isinstance(matmul, Cpu) and not (obstacle := cpu.unsupported()):
        return cpu.CpuAttention(path=matmul.path, threads=matmul.threads, rank=rank)
    if matmul.name == "hopper":
        from infire_jax.layers.attention.hopper import HopperAttention  # Pallas takes a while to import

        obstacles = (HopperAttention.unsupported(kv.head_dim, kv.group, kv.dtype, rank) for kv in shapes)
        if not (obstacle := next(filter(None, obstacles), None)):
            return HopperAttention(interpret=matmul.interpret, rank=rank)  # type: ignore[attr-defined]
    if obstacle:
        logger.warning("attention is on the slow path, in plain XLA: %s", obstacle)
    return PagedAttention(rank=rank)
