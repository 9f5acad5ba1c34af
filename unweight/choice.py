"""Which back end a device gets."""

import functools
import importlib
import logging

import jax

from unweight import cpu
from unweight.backend import Backend

logger = logging.getLogger("unweight")

# The package and class of each GPU back end, the fastest first. A package has `unsupported(device)`, and is
# imported only for a GPU, since Pallas takes a while to import.
GPU_BACKENDS = {"unweight.hopper": "Hopper"}


def backend_for(device: jax.Device | None = None, name: str = "auto", threads: int | None = None) -> Backend:
    """The back end of that name, or with "auto" the fastest that the device can run.

    The names are "reference", "hopper", "cpu-portable", "cpu-avx2", "cpu-avx512" and "cpu-avx512bf16". One
    that cannot run raises `ValueError`; "auto" logs why, and takes the reference. `threads` is for the CPU.
    """
    device = device or jax.local_devices()[0]
    if device.platform == "cpu":
        kernels: dict[str, Backend] = {
            f"cpu-{path}": cpu.Cpu(path=path, threads=threads or cpu.cores()) for path in cpu.paths()
        }
        reference, obstacle = Backend(), cpu.unsupported()
    else:
        from unweight.layouts.fragments import Fragments
        from unweight.layouts.int4_fragments import Int4Fragments
        from unweight.layouts.scaled_fragments import Fp8Fragments, Mxfp4Fragments

        packages = {importlib.import_module(package): kind for package, kind in GPU_BACKENDS.items()}
        obstacles = {package: package.unsupported(device) for package in packages}
        able = [getattr(package, kind)() for package, kind in packages.items() if not obstacles[package]]
        kernels, obstacle = {each.name: each for each in able}, "; ".join(filter(None, obstacles.values()))
        reference = Backend(coded=Fragments, int4=Int4Fragments, fp8=Fp8Fragments, mxfp4=Mxfp4Fragments)
    choices = {**kernels, "reference": reference}
    if name == "auto":
        if not kernels:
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
