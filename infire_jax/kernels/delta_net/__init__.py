"""Gated DeltaNet: a short causal convolution, and then a matrix for each head that the delta rule updates."""
