"""Plain dataclasses that the other packages exchange. They need no JAX."""
