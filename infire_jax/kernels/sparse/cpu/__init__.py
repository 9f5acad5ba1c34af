"""Sparse attention on the CPU: C++ loops behind `jax.ffi`."""

from infire_jax.kernels.sparse.cpu.kernel import CpuSelector, CpuSparseAttention, unsupported

__all__ = ["CpuSelector", "CpuSparseAttention", "unsupported"]
