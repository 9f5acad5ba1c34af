"""Everything between a caller and the token engine, shared by every front door. Importing it needs no JAX."""
