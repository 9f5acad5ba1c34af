"""The checks of a back end's encoder, matmul and lookup."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

import unweight
from infire_jax.kernels.checks.launch import KernelFault, blaming, on_each, replicated, results
from infire_jax.kernels.checks.problem import Problem, multiply
from infire_jax.kernels.workload import MatmulShape
from unweight.backend import Backend

ABRIDGED_ROWS, STRIP = 256, 64
ABRIDGED_MEMBERS, ABRIDGED_BATCH = 8, 64  # enough for a grouped matmul to reach every loop of the CPU


def check_matmul(backend: Backend, matmul: MatmulShape, devices: Sequence[jax.Device]) -> None:
    problem, kernel = Problem(matmul, outliers=True), f"the {backend.name} matmul of {matmul}"
    with blaming(kernel, devices):
        (packed,) = problem.encode(backend, devices[0])
        operands = jax.device_put(
            ([problem.x(tokens) for tokens in matmul.batches], packed), replicated(devices)
        )
        products = on_each(lambda xs, w: multiply(xs, [w] * len(xs)), devices)(*operands)
        for tokens, product in zip(matmul.batches, products, strict=True):
            for device, sums in results(product):
                if wrong := problem.count_wrong(sums):
                    how = (
                        f" with {backend.choice(matmul.shape, tokens)}"
                        if backend.has_kernel(matmul.layout)
                        else ""
                    )
                    raise KernelFault(
                        f"{kernel} got {wrong} of {sums.size} sums wrong on {device}, at batch {tokens}{how}"
                    )


def check_lookup(backend: Backend, matmul: MatmulShape, devices: Sequence[jax.Device]) -> None:
    problem, kernel = Problem(matmul, outliers=True), f"the {backend.name} lookup in {matmul}"
    ids = np.linspace(0, matmul.shape[0] - 1, 16).astype(np.int32)  # the first row has an outlier
    with blaming(kernel, devices):
        (packed,) = problem.encode(backend, devices[0])
        found = on_each(unweight.lookup, devices)(*jax.device_put((packed, ids), replicated(devices)))
        for device, rows in results(found):
            if rows.tobytes() != problem.rows(ids).tobytes():
                raise KernelFault(f"{kernel} returned other bits than were encoded on {device}")


def abridge(backend: Backend, matmul: MatmulShape) -> tuple[Backend, MatmulShape]:
    """A smaller check: a few rows with the same ragged edge, and each choice's least and largest batch.

    That will do on a CPU, where one machine code serves all sizes. A GPU's is compiled for each.
    """
    shape = ABRIDGED_ROWS + matmul.shape[0] % STRIP, matmul.shape[1]
    small = dataclasses.replace(matmul, shape=shape, layout=matmul.layout.with_room(shape, 0))
    if matmul.op == "grouped matmul":  # never tuned
        count = min(matmul.count, ABRIDGED_MEMBERS)
        return backend, dataclasses.replace(small, count=count, batches=(ABRIDGED_BATCH,))
    by_choice: dict[object, list[int]] = {}
    for tokens in matmul.batches:
        by_choice.setdefault(backend.choice(matmul.shape, tokens), []).append(tokens)
    kept = {end(batches): choice for choice, batches in by_choice.items() for end in (min, max)}
    backend = dataclasses.replace(backend, tuned=frozenset())
    for tokens, choice in kept.items():
        backend = backend.with_choice(shape, tokens, choice)
    return backend, dataclasses.replace(small, batches=tuple(sorted(kept)))
