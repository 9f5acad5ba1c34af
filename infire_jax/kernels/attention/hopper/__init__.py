"""Paged attention for H100 and H200 cards, in Pallas."""

from infire_jax.kernels.attention.hopper.attention import HopperAttention

__all__ = ["HopperAttention"]
