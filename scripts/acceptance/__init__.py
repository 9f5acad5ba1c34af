"""The parts of scripts/gpu_check.py. Each has a `run(backend, device, scale)` that yields its results.

They import only what a machine with JAX and Flax is likely to have, and need nothing built. What needs more
is skipped where that is missing.
"""
