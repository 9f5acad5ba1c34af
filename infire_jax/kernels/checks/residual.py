"""The checks of the fused kernels that bring a layer's output into the residual stream."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infire_jax.kernels.checks.launch import KernelFault, blaming, on_each, replicated, results
from infire_jax.kernels.checks.problem import Problem
from infire_jax.kernels.workload import MatmulShape
from unweight import Packed
from unweight.backend import Backend

BF16, F32 = np.dtype(jnp.bfloat16), np.dtype(np.float32)
BF16_ROUNDING = 2.0**-8
TOKENS, ROWS, GAIN, EPSILON = 3, 8, 0.75, 0.25  # a norm that forgets either number is far off
OFFSETS = {BF16: 0.0, F32: 1.0}  # of the norm's weights, by the dtype of its result


def check_rounded_matmul(backend: Backend, matmul: MatmulShape, devices: Sequence[jax.Device]) -> None:
    problem, kernel = Problem(matmul, outliers=True), f"the {backend.name} rounded matmul of {matmul}"
    with blaming(kernel, devices):
        (packed,) = problem.encode(backend, devices[0])
        xs = [problem.x(tokens) for tokens in matmul.batches]
        multiply = on_each(lambda xs, w: [backend.rounded_matmul(x, w) for x in xs], devices)
        for product in multiply(*jax.device_put((xs, packed), replicated(devices))):
            for device, sums in results(product):
                if wrong := problem.count_wrong(sums.astype(np.float32), rounding=BF16_ROUNDING):
                    raise KernelFault(
                        f"{kernel} got {wrong} of {sums.size} sums wrong on {device}, at batch {len(sums)}"
                    )


def check_add_norm(
    choose: Callable[[Backend, int], Callable[..., Any] | None],
    backend: Backend,
    matmul: MatmulShape,
    devices: Sequence[jax.Device],
) -> None:
    """Check the kernel that `choose` gives, on every form in which this matmul's result can reach it."""
    hidden, random = matmul.shape[0], np.random.default_rng(0)
    if (add_norm := choose(backend, hidden)) is None:
        return
    kernel = f"the {backend.name} residual and norm of {hidden} numbers"
    x = random.standard_normal((TOKENS, hidden), np.float32)
    weight = random.standard_normal(hidden).astype(matmul.dtype)
    with blaming(kernel, devices):
        forms = [(1, BF16), *((parts, F32) for parts in sorted({1, *counts_of_parts(backend, matmul)}))]
        terms = [random.standard_normal((parts, ROWS, hidden)).astype(dtype) for parts, dtype in forms]

        def each_form(x: jax.Array, terms: list[jax.Array], weight: jax.Array) -> list[list[Any]]:
            return [
                [add_norm(x, it, weight, GAIN, EPSILON, dtype, offset=OFFSETS[dtype]) for dtype in OFFSETS]
                for it in terms
            ]

        for given, outputs in zip(terms, on_each(each_form, devices)(x, terms, weight), strict=True):
            total = x + GAIN * given[:, :TOKENS].astype(np.float64).sum(0)
            normalised = total / np.sqrt((total**2).mean(-1, keepdims=True) + EPSILON)
            wanted = [(total, normalised * (offset + weight.astype(F32))) for offset in OFFSETS.values()]
            for output, expected in zip(jax.tree.leaves(outputs), jax.tree.leaves(wanted), strict=True):
                rounding = BF16_ROUNDING if output.dtype == BF16 else 0
                for device, found in results(output):
                    if not np.allclose(found.astype(F32), expected, rtol=rounding + 1e-5, atol=1e-5):
                        raise KernelFault(f"{kernel} is wrong on {device}, with {len(given)} terms")


def counts_of_parts(backend: Backend, matmul: MatmulShape) -> set[int]:
    arrays = matmul.layout.abstract(matmul.shape, matmul.dtype)
    packed = Packed(arrays, matmul.shape, matmul.dtype, matmul.layout, backend)
    xs = (jax.ShapeDtypeStruct((tokens, matmul.shape[1]), matmul.dtype) for tokens in matmul.batches)
    return {jax.eval_shape(backend.partial_sums, x, packed).shape[0] for x in xs}
