"""Matrices that stay losslessly compressed in device memory, and are multiplied as they lie."""

from unweight.api import decode, encode, lookup, matmul, plan
from unweight.choice import backend_for
from unweight.packed import Packed, Stack
from unweight.quantized import Quantized
from unweight.stacks import decode_member, encode_stack, grouped_matmul

__all__ = [
    "Packed",
    "Quantized",
    "Stack",
    "backend_for",
    "decode",
    "decode_member",
    "encode",
    "encode_stack",
    "grouped_matmul",
    "lookup",
    "matmul",
    "plan",
]
