"""Structured output: what a reply must match, as a grammar for llguidance. Importing it needs no JAX."""
