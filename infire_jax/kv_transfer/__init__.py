"""Moves a prompt's KV cache from the mesh that prefills it to the one that decodes."""
