"""The kernels that Llama has no use for, checked at the sizes of the models that do."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from acceptance.records import Record, attempt
from acceptance.scale import Family, Scale
from infire_jax.kernels.attention.paged import PagedAttention
from infire_jax.kernels.checks import (
    KernelFault,
    check_attention,
    check_fused_decode,
    check_grouped_matmul,
    check_matmul,
)
from infire_jax.kernels.checks.launch import workers_for
from infire_jax.kernels.registry import choose_attention, on_kernels
from infire_jax.kernels.workload import MatmulShape
from unweight import api, stacks
from unweight.backend import Backend


def run(backend: Backend, device: jax.Device, scale: Scale) -> Iterator[Record]:
    with workers_for(backend) as pool:
        started = [
            pool.submit(attempt, f"{name}, {what}", *check, [device])
            for name, family in scale.families.items()
            for what, *check in checks_of(family, backend, device)
        ]
        yield from (check.result() for check in started)


def checks_of(family: Family, backend: Backend, device: jax.Device) -> Iterator[tuple[Any, ...]]:
    """What each check is of, and then the check and its arguments, but for the devices."""
    attention = choose_attention(backend, family.heads, family.ops)
    has_kernels = type(attention) is not PagedAttention
    for shape in family.heads:
        yield f"attention of {shape.head_dim}", check_attention, attention, shape
        if attention.fuses(shape):
            yield f"fused decode of {shape.head_dim}", check_fused_decode, attention, shape
    for op, kernel in attention.op_kernels:
        has_kernels &= kernel != op.reference(attention)
        yield op.name, op.check, kernel, attention
    for each in family.matrices:
        held = each.shape, jnp.bfloat16, backend, 0, each.format
        weights = stacks.abstract(each.count, *held) if each.count > 1 else api.abstract(*held)
        matmul = MatmulShape.of(weights, each.format, each.rows)
        has_kernels &= bool(on_kernels([matmul], backend, device))
        yield str(matmul), check_grouped_matmul if each.count > 1 else check_matmul, backend, matmul
    if device.platform != "cpu":
        yield "no slow path", refuse_the_slow_path, has_kernels


def refuse_the_slow_path(has_kernels: bool, devices: list[jax.Device]) -> None:
    """The checks pass in plain XLA too, which would say nothing of the kernels."""
    if not has_kernels:
        raise KernelFault(f"an op has no kernel on {devices[0]}")
