"""The start-up check of Gated DeltaNet: steps on random data, against the recurrence in NumPy's float64."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from infire_jax.contracts.cache_spec import ROW_BYTES, rows_of
from infire_jax.kernels.checks.launch import KernelFault, blaming, on_each, results
from infire_jax.kernels.delta_net.reference import DeltaNetKernel
from infire_jax.kernels.delta_net.rule import LENGTH_EPSILON, DeltaShape, Weights
from infire_jax.kernels.state_pool import StateBatch

LANES = ROW_BYTES // 4


class Run(NamedTuple):
    """One sequence of a step. Its state comes from one slot of the pool, or from zeros, and goes to one."""

    length: int
    kept: int
    source: int | None
    target: int


UNUSED = Run(0, 0, 0, 0)  # slot 0 stands for the null page
PREFILL = (Run(70, 70, 1, 2), Run(1, 1, 3, 3), Run(5, 5, None, 4), UNUSED)
DECODE = (Run(1, 1, 1, 2), Run(1, 1, 3, 3), Run(1, 1, None, 4), UNUSED)
DRAFTS = (Run(4, 2, 1, 1), Run(3, 1, None, 2), Run(2, 2, 3, 4), UNUSED)


@dataclasses.dataclass
class Problem:
    """One step on random data. The slots that no run reads hold NaNs."""

    shape: DeltaShape
    runs: Sequence[Run]
    tokens: int
    decode: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        shape, runs = self.shape, self.runs
        random = np.random.default_rng(self.seed)
        normal: Callable[..., Any] = functools.partial(random.standard_normal, dtype=np.float32)
        # From heads that remember a whole run to heads that forget within a few tokens.
        rates = np.linspace(-5, 0, shape.heads, dtype=np.float32)
        vectors: tuple[Any, ...] = (
            normal((shape.channels, shape.taps)) / 2,
            rates,
            normal(shape.heads),
            normal(shape.value_dim),
        )
        self.weights = Weights(*(each.astype(jnp.bfloat16) for each in vectors))
        self.projected = normal((self.tokens, shape.width))

        matrix, history = rows_of(shape.matrix_size), rows_of(shape.history_size)
        self._rows = shape.heads * matrix + shape.key_heads * history
        self._firsts = (
            matrix * np.arange(shape.heads),
            matrix * shape.heads + history * np.arange(shape.key_heads),
        )
        slots = 1 + max(max(run.source or 0, run.target) for run in runs)
        self.pool = np.full((slots * self._rows, LANES), np.nan, np.float32)
        for slot in {run.source for run in runs if run.source}:
            self.pool[slot * self._rows : (slot + 1) * self._rows] = normal((self._rows, LANES))

    @property
    def states(self) -> StateBatch:
        def rows(slots: list[int]) -> tuple[np.ndarray, ...]:
            return tuple(
                (np.array(slots)[:, None] * self._rows + each).astype(np.int32) for each in self._firsts
            )

        runs = self.runs
        single = self.decode and self.tokens == len(runs) and all(run.length <= 1 for run in runs)
        fields: tuple[Any, ...] = (
            np.cumsum([0, *(run.length for run in runs)], dtype=np.int32),
            np.array([run.kept for run in runs], np.int32),
            np.array([run.source is None for run in runs]),
            rows([run.target if run.source is None else run.source for run in runs]),
            rows([run.target for run in runs]),
            self.decode,
            single,
        )
        return StateBatch(*fields)

    def state_in(self, pool: np.ndarray, slot: int) -> tuple[np.ndarray, np.ndarray]:
        """A slot's matrices, and its convolution's inputs as [taps - 1, channels]."""
        shape, numbers = self.shape, pool.view(np.float32)[slot * self._rows :].ravel()
        matrices, history = (
            np.stack([numbers[first * LANES :][:size] for first in firsts])
            for firsts, size in zip(self._firsts, (shape.matrix_size, shape.history_size), strict=True)
        )
        history = history.reshape(shape.key_heads, shape.taps - 1, -1).swapaxes(0, 1)
        parts = np.split(history, [shape.key_dim, 2 * shape.key_dim], axis=2)
        inputs = np.hstack([part.reshape(shape.taps - 1, -1) for part in parts])
        return matrices.reshape(shape.heads, shape.key_dim, -1), inputs

    def expected(self, run: Run, start: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The outputs of a run that starts at that token, and the state that it stores."""
        shape, own = self.shape, slice(start, start + run.length)
        conv, log_rate, step_bias, norm = (np.asarray(each, np.float64) for each in self.weights)
        state, history = (
            each.astype(np.float64) if run.source else np.zeros(each.shape)
            for each in self.state_in(self.pool, run.source or 0)
        )
        x, gates, logits = np.split(
            self.projected[own].astype(np.float64), [shape.channels, -2 * shape.heads], 1
        )
        inputs = np.vstack([history, x])
        mixed = _silu(np.sum([inputs[tap : tap + run.length] * conv[:, tap] for tap in range(shape.taps)], 0))
        keys = shape.key_heads * shape.key_dim
        q, k, v = np.split(mixed, [keys, 2 * keys], axis=1)
        q, k = (x.reshape(run.length, -1, 1, shape.key_dim).repeat(shape.group, 1) for x in (q, k))
        q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + LENGTH_EPSILON) for x in (q, k))
        strength, step = np.split(logits[..., None, None], 2, axis=1)
        decays = np.exp(-np.exp(log_rate[:, None, None]) * np.logaddexp(0, step + step_bias[:, None, None]))
        found, stored = [], state
        for token, value in enumerate(v.reshape(run.length, shape.heads, 1, -1)):
            state = state * decays[token]
            state += k[token].swapaxes(1, 2) * ((value - k[token] @ state) / (1 + np.exp(-strength[token])))
            found.append(q[token] @ state / np.sqrt(shape.key_dim))
            stored = state if token < run.kept else stored
        out = np.array(found)
        out *= norm / np.sqrt((out * out).mean(-1, keepdims=True) + shape.epsilon)
        gated = out.reshape(run.length, -1) * _silu(gates)
        return gated, stored, inputs[run.kept : run.kept + shape.taps - 1]

    def error(self, out: np.ndarray, pool: np.ndarray) -> float:
        """The largest relative error of a token's outputs, a matrix or an input, or NaN."""
        errors, start = [0.0 if np.isfinite(out).all() else np.nan], 0
        for run in (run for run in self.runs if run.length):
            found = out[start : start + run.length], *self.state_in(pool, run.target)
            for ours, exact in zip(found, self.expected(run, start), strict=True):
                missed, whole = (np.linalg.norm(x.reshape(len(x), -1), axis=1) for x in (ours - exact, exact))
                errors.extend(missed / np.maximum(whole, 1e-30))
            start += run.length
        return float(np.max(errors))


def _silu(x: np.ndarray) -> np.ndarray:
    return x / (1 + np.exp(-x))


def problems(shape: DeltaShape) -> dict[str, Problem]:
    return {
        "prefill": Problem(shape, PREFILL, 80),
        "decode": Problem(shape, DECODE, len(DECODE), decode=True),
        "decode with drafts": Problem(shape, DRAFTS, 16, decode=True),
    }


def check_delta_net(kernel: DeltaNetKernel, pool_dtype: np.dtype, devices: Sequence[jax.Device]) -> None:
    for phase, problem in problems(kernel.shape).items():
        name = f"{kernel.name} Gated DeltaNet in {phase}"
        with blaming(name, devices):
            out, pool = on_each(kernel, devices)(
                problem.weights, problem.projected, problem.pool.view(pool_dtype), problem.states
            )
            for (device, found), (_, stored) in zip(results(out), results(pool), strict=True):
                if not (error := problem.error(found, stored)) <= kernel.tolerance(problem.decode):
                    raise KernelFault(f"{name} is wrong on {device}, by {error:.2g} of a result's size")
