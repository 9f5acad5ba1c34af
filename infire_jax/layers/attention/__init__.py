"""The attention layers, and the caches that they read."""
