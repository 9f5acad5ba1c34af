"""Matrices that stay losslessly compressed in device memory, and are multiplied as they lie.

Each name is imported on first use, so that `unweight.cgroups` can be read before JAX and NumPy start threads.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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

_EXPORTS = {
    ".api": ("decode", "encode", "lookup", "matmul", "plan"),
    ".choice": ("backend_for",),
    ".packed": ("Packed", "Stack"),
    ".quantized": ("Quantized",),
    ".stacks": ("decode_member", "encode_stack", "grouped_matmul"),
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
