"""Everything between a caller and the token engine, shared by all entry points. It needs no JAX."""
