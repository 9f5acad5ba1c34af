"""Paged attention for H100 and H200 cards, in Pallas."""

from infire_jax.layers.attention.hopper.attention import HopperAttention

__all__ = ["HopperAttention"]
