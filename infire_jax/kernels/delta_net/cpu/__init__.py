"""Gated DeltaNet on the CPU: C++ loops behind `jax.ffi`."""
