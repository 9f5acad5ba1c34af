"""LLM inference on JAX from losslessly compressed weights."""
