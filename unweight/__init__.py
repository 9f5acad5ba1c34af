"""Matrices that stay losslessly compressed in device memory, and are multiplied as they lie."""

from unweight.api import decode, encode, lookup, matmul, plan
from unweight.choice import backend_for
from unweight.packed import Packed

__all__ = ["Packed", "backend_for", "decode", "encode", "lookup", "matmul", "plan"]
