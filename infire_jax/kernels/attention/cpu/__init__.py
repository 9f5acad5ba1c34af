"""Paged attention on the CPU: C++ loops behind `jax.ffi`."""

from infire_jax.kernels.attention.cpu.kernel import CpuAttention, unsupported

__all__ = ["CpuAttention", "unsupported"]
