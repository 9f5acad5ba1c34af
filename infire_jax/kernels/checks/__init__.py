"""Runs kernels on the real devices, and compares what they return with NumPy's answer in float64."""

from infire_jax.kernels.checks.attention import check_attention, check_fused_decode
from infire_jax.kernels.checks.grouped import check_grouped_matmul
from infire_jax.kernels.checks.launch import KernelFault
from infire_jax.kernels.checks.matmul import abridge, check_lookup, check_matmul
from infire_jax.kernels.checks.residual import check_add_norm, check_rounded_matmul

__all__ = [
    "KernelFault",
    "abridge",
    "check_add_norm",
    "check_attention",
    "check_fused_decode",
    "check_grouped_matmul",
    "check_lookup",
    "check_matmul",
    "check_rounded_matmul",
]
