"""Attention over a paged KV cache: the layer, and a kernel for each back end."""
