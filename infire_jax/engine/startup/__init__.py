"""The engine's start-up: devices, placement, weights and the KV cache's size."""
