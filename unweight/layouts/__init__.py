"""The resident layouts, each defined in plain JAX."""
