"""Paged attention: the reference in plain JAX, and a kernel for each back end."""
