"""Speculative decoding: draft some tokens cheaply, and let one decode step check them all."""
