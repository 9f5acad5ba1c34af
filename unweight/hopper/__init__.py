"""Pallas kernels for H100 and H200 cards."""
