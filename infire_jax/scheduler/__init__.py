"""Decides what each step computes, and manages the KV cache's pages. It needs no JAX."""
