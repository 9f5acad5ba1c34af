"""The check of a back end's stacks: their encoder and the grouped matmul."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from infire_jax.kernels.checks.launch import KernelFault, blaming, on_each, replicated, results
from infire_jax.kernels.checks.problem import Problem
from infire_jax.kernels.workload import MatmulShape
from unweight import Stack
from unweight.backend import Backend
from unweight.packed import Arrays

DISTINCT_MEMBERS = 5  # each is the problem's matrix from another row on


def check_grouped_matmul(backend: Backend, matmul: MatmulShape, devices: Sequence[jax.Device]) -> None:
    problem = Problem(matmul, outliers=True)
    kernel = f"the {backend.name} grouped matmul of {matmul}"
    shifts = np.arange(matmul.count) % DISTINCT_MEMBERS
    with blaming(kernel, devices):
        members = [problem.matrix(shift) for shift in range(shifts.max() + 1)]
        layout, encoded = problem.encode_alike(members, backend, devices[0])

        def repeat(encoded: list[Arrays]) -> Arrays:
            return jax.tree.map(lambda *parts: jnp.stack(parts)[shifts], *encoded)

        arrays = on_each(repeat, devices)(jax.device_put(encoded, replicated(devices)))
        stack = Stack(arrays, matmul.count, matmul.shape, matmul.dtype, layout, backend)
        multiply = on_each(backend.grouped_matmul, devices)
        for rows in matmul.batches:
            for sizes in groupings(rows, matmul.count):
                x, ends = problem.x(rows), np.cumsum(sizes)
                x[ends[-1] :] = np.nan
                product = multiply(*jax.device_put((x, stack, sizes), replicated(devices)))
                for device, sums in results(product):
                    wrong = int(np.count_nonzero(sums[ends[-1] :]))
                    for size, end, shift in zip(sizes, ends, shifts, strict=True):
                        wrong += problem.count_wrong(sums[end - size : end], end - size, int(shift))
                    if wrong:
                        raise KernelFault(
                            f"{kernel} got {wrong} of {sums.size} sums wrong on {device}, with {rows} rows"
                        )


def groupings(rows: int, count: int) -> list[np.ndarray]:
    """Two sets of group sizes: even ones, and 0 to 6 rows each with one long group and rows left over."""
    even = rows * np.arange(1, count + 1) // count
    ragged = np.minimum(np.cumsum(np.arange(count) % 7), rows // 2)
    ragged[-1] = rows - rows // 4
    return [np.diff(ends, prepend=0).astype(np.int32) for ends in (even, ragged)]
