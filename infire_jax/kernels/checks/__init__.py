"""Runs kernels on the real devices, and compares what they return with NumPy's answer in float64."""

from infire_jax.kernels.checks.attention import check_attention
from infire_jax.kernels.checks.grouped import check_grouped_matmul
from infire_jax.kernels.checks.launch import KernelFault
from infire_jax.kernels.checks.matmul import abridge, check_lookup, check_matmul

__all__ = [
    "KernelFault",
    "abridge",
    "check_attention",
    "check_grouped_matmul",
    "check_lookup",
    "check_matmul",
]
