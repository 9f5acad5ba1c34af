"""Which back end a device gets."""

import functools
import logging

import jax

from unweight import cpu
from unweight.backend import Backend

logger = logging.getLogger("unweight")


def backend_for(device: jax.Device | None = None, name: str = "auto", threads: int | None = None) -> Backend:
    """The back end of that name, or with "auto" the fastest that the device can run.

    The names are "reference", "hopper", "cpu-portable", "cpu-avx2", "cpu-avx512" and "cpu-avx512bf16". One
    that cannot run raises `ValueError`; "auto" logs why, and takes the reference. `threads` is for the CPU.
    """
    device = device or jax.local_devices()[0]
    on_cpu = device.platform == "cpu"
    if on_cpu:
        kernels: dict[str, Backend] = {
            f"cpu-{path}": cpu.Cpu(path=path, threads=threads or cpu.cores()) for path in cpu.paths()
        }
        reference, obstacle = Backend(), cpu.unsupported()
    else:
        from unweight import hopper  # Pallas takes a while to import
        from unweight.layouts.fragments import Fragments
        from unweight.layouts.int4_fragments import Int4Fragments

        reference, obstacle = Backend(coded=Fragments, int4=Int4Fragments), hopper.unsupported(device)
        kernels = {} if obstacle else {"hopper": hopper.Hopper()}
    choices = {**kernels, "reference": reference}
    if name == "auto":
        if obstacle:
            warn_once(f"on the slow path, which rebuilds weights in plain XLA: {obstacle}")
        return next(iter(choices.values()))
    if name not in choices:
        why = f" ({obstacle})" if obstacle else ""
        raise ValueError(
            f"the {name} kernels cannot run on this {device.device_kind}{why};"
            f" choose from {', '.join(choices)}"
        )
    return choices[name]


@functools.cache
def warn_once(message: str) -> None:
    logger.warning(message)
