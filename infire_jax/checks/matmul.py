"""The checks of a back end's encoder, matmul and lookup."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

import unweight
from infire_jax.checks.grouped import abridge_stack
from infire_jax.checks.launch import KernelFault, blaming, on_each, replicated, results
from infire_jax.checks.problem import Problem, multiply
from infire_jax.engine.usage import StackUse, Use
from unweight.backend import Backend
from unweight.packed import CodedLayout
from unweight.quantized import QuantizedLayout

ABRIDGED_ROWS, STRIP = 256, 64


def check_matmul(backend: Backend, use: Use, devices: Sequence[jax.Device]) -> None:
    problem, kernel = Problem(use, outliers=True), f"the {backend.name} matmul of {use}"
    with blaming(kernel, devices):
        (packed,) = problem.encode(backend, devices[0])
        operands = jax.device_put(
            ([problem.x(tokens) for tokens in use.batches], packed), replicated(devices)
        )
        products = on_each(lambda xs, w: multiply(xs, [w] * len(xs)), devices)(*operands)
        for tokens, product in zip(use.batches, products, strict=True):
            for device, sums in results(product):
                if wrong := problem.count_wrong(sums):
                    how = (
                        f" with {backend.choice(use.shape, tokens)}" if backend.has_kernel(use.layout) else ""
                    )
                    raise KernelFault(
                        f"{kernel} got {wrong} of {sums.size} sums wrong on {device}, at batch {tokens}{how}"
                    )


def check_lookup(backend: Backend, use: Use, devices: Sequence[jax.Device]) -> None:
    problem, kernel = Problem(use, outliers=True), f"the {backend.name} lookup in {use}"
    ids = np.linspace(0, use.shape[0] - 1, 16).astype(np.int32)  # the first row has an outlier
    with blaming(kernel, devices):
        (packed,) = problem.encode(backend, devices[0])
        found = on_each(unweight.lookup, devices)(*jax.device_put((packed, ids), replicated(devices)))
        for device, rows in results(found):
            if rows.tobytes() != problem.rows(ids).tobytes():
                raise KernelFault(f"{kernel} returned other bits than were encoded on {device}")


def abridge(backend: Backend, use: Use) -> tuple[Backend, Use]:
    """The same choices on a few rows with the same ragged edge, each at its least and its largest batch.

    That will do on a CPU, where one machine code serves all sizes. A GPU's is compiled for each.
    """
    shape, layout = (ABRIDGED_ROWS + use.shape[0] % STRIP, use.shape[1]), use.layout
    if isinstance(layout, CodedLayout | QuantizedLayout) and layout.compressed:
        layout = type(layout)(layout.capacities(shape)[0])
    if isinstance(use, StackUse):  # never tuned
        return backend, abridge_stack(dataclasses.replace(use, shape=shape, layout=layout))
    by_choice: dict[object, list[int]] = {}
    for tokens in use.batches:
        by_choice.setdefault(backend.choice(use.shape, tokens), []).append(tokens)
    kept = {end(batches): choice for choice, batches in by_choice.items() for end in (min, max)}
    backend = dataclasses.replace(backend, tuned=frozenset())
    for tokens, choice in kept.items():
        backend = backend.with_choice(shape, tokens, choice)
    return backend, Use(shape, use.dtype, layout, tuple(sorted(kept)))
