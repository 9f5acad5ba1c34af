"""Gated DeltaNet on Hopper, in Pallas."""
