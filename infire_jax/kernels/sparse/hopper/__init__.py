"""Sparse attention in Pallas, for Hopper."""

from infire_jax.kernels.sparse.hopper.kernel import HopperSelector, HopperSparseAttention

__all__ = ["HopperSelector", "HopperSparseAttention"]
