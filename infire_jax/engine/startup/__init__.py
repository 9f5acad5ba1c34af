"""From the engine's options to its runners: devices, placement, weights and the KV cache's size."""
