"""The CPU back end: C++ loops behind `jax.ffi`."""

from unweight.cgroups import cores
from unweight.cpu.backend import Cpu
from unweight.cpu.library import paths, unsupported

__all__ = ["Cpu", "cores", "paths", "unsupported"]
