"""Finds the fastest candidate for one matrix at one batch size, among those that are right."""

import dataclasses
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from infire_jax.kernels.checks.launch import KernelFault, blaming
from infire_jax.kernels.workload import MatmulShape
from infire_jax.tuning.timing import Bench, Program, race
from unweight.backend import Backend
from unweight.cgroups import cores
from unweight.cpu import Cpu
from unweight.packed import Shape

logger = logging.getLogger("infire_jax")

LEAST_GAIN = 1.03  # below this, a win is as likely to be noise


@dataclasses.dataclass(frozen=True)
class Finding:
    shape: Shape
    batch: int  # the bucket's
    default: Any
    default_seconds: float
    best: Any  # the default, unless another clearly beats it
    best_seconds: float

    @property
    def improves(self) -> bool:
        return self.best != self.default


def search(bench: Bench, backend: Backend, matmul: MatmulShape, tokens: int, device: jax.Device) -> Finding:
    """Time a matmul's candidates against each other.

    One that fails is left out, with a warning. If the default does, this raises `KernelFault`.
    """

    def name(choice: Any) -> str:
        return f"{choice} for {matmul} at batch {tokens}"

    def build(choice: Any) -> Program:
        with blaming(name(choice), [device]):
            return bench.program(backend.with_choice(matmul.shape, tokens, choice), tokens)

    default, *_ = candidates = backend.candidates(matmul.shape, tokens)
    with ThreadPoolExecutor(min(8, cores()), "infire-compile") as compilers:
        builds = {choice: compilers.submit(build, choice) for choice in candidates}
    timers = {}
    products: dict[Any, np.ndarray] = {}
    for choice, built in builds.items():
        try:
            with blaming(name(choice), [device]):
                product = built.result().product()
            if wrong := bench.problem.count_wrong(product):
                raise KernelFault(f"{name(choice)} got {wrong} of {product.size} sums wrong")
            if (
                isinstance(backend, Cpu)
                and products.setdefault(default, product).tobytes() != product.tobytes()
            ):
                raise KernelFault(f"{name(choice)} changes the bits of the result")
            timers[choice] = built.result().timer()
        except KernelFault as fault:
            if choice == default:
                raise
            logger.warning("left out: %s", fault)

    seconds = dict(zip(timers, race(list(timers.values())), strict=True))
    best = min(seconds, key=seconds.__getitem__)
    if best != default:  # the fastest of many was also the luckiest, so it has to win again
        seconds[default], seconds[best] = race([timers[default], timers[best]])
    best = best if seconds[default] >= LEAST_GAIN * seconds[best] else default
    return Finding(matmul.shape, backend.bucket(tokens), default, seconds[default], best, seconds[best])
