"""Times matmuls on one device as a model meets them: one after another, with weights that are not cached."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from infire_jax.kernels.checks.launch import results
from infire_jax.kernels.checks.problem import Problem, multiply
from infire_jax.kernels.workload import MatmulShape
from unweight.backend import Backend

# Several times the last cache. On a GPU, also enough work that the host's time to launch it does not count.
CPU_BYTES, GPU_BYTES, MOST_COPIES = 256 << 20, 1 << 30, 32
CPU_CHAIN_TOKENS = 8  # over the matmuls of one program
ROUNDS, ROUND_SECONDS = 5, 0.02


class Bench:
    """Copies of a synthetic matrix with as many escapes as a trained one, which programs take in turns."""

    def __init__(self, backend: Backend, matmul: MatmulShape, device: jax.Device) -> None:
        self.problem, self._device = Problem(matmul, outliers=False), device
        total = CPU_BYTES if device.platform == "cpu" else GPU_BYTES
        count = -(-total // (math.prod(matmul.shape) * matmul.dtype.itemsize))
        self._copies = self.problem.encode(backend, device, min(count, MOST_COPIES))

    def program(self, backend: Backend, tokens: int) -> "Program":
        chain = len(self._copies)
        if self._device.platform == "cpu":
            chain = min(-(-CPU_CHAIN_TOKENS // tokens), chain)
        copies = [copy.with_backend(backend) for copy in self._copies]
        groups = [copies[first : first + chain] for first in range(0, len(copies) - chain + 1, chain)]
        # An operand for each, since XLA merges matmuls that share one.
        return Program([jax.device_put(self.problem.x(tokens), self._device)] * chain, groups)


class Program:
    def __init__(self, xs: list[jax.Array], groups: Sequence[list[Any]]) -> None:
        self._xs, self._turns = xs, itertools.cycle(groups)
        self._compiled = jax.jit(multiply).lower(xs, groups[0]).compile()

    def product(self) -> np.ndarray:
        return next(results(self._compiled(self._xs, next(self._turns))[0]))[1]

    def timer(self) -> Callable[[], float]:
        """A timer of one matmul, in seconds."""
        measure = timer(lambda: self._compiled(self._xs, next(self._turns)))
        return lambda: measure() / len(self._xs)


def timer(launch: Callable[[], Any]) -> Callable[[], float]:
    """Measures the seconds of one launch, among enough of them to keep the device busy for a round."""

    def measure(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            last = launch()
        jax.block_until_ready(last)
        return (time.perf_counter() - start) / count

    measure(1)
    return functools.partial(measure, max(round(ROUND_SECONDS / measure(1)), 1))


def race(timers: Sequence[Callable[[], float]], rounds: int = ROUNDS) -> list[float]:
    """The median of each timer. They take turns, so that a drift in clock speed or load meets all alike."""
    laps = [[measure() for measure in timers] for _ in range(rounds)]
    return [statistics.median(seconds) for seconds in zip(*laps, strict=True)]
