"""The start-up checks of sparse attention: a step of prefill and one of decode, on either side of top-k."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infire_jax.kernels.attention.paged import Batch, PagedAttention
from infire_jax.kernels.checks.launch import KernelFault, blaming, on_each, replicated, results
from infire_jax.kernels.sparse.reference import Selector, SparseAttention

# The positions beyond top-k. A GPU needs so many before its blocks go round their loops.
CPU_EXCESS, GPU_EXCESS = 100, 9000
CHUNKS, PREFILL_TOKENS, SEQUENCES = (9, 4, 2), 16, 4  # the last token and the last sequence are padding
SHARPNESS = 3  # so few keys decide a result that a lost one shows


class Contexts:
    """Three sequences in a pool: one far beyond top-k, one that crosses it, and one that has just begun."""

    def __init__(self, top_k: int, attention: PagedAttention, devices: Sequence[jax.Device]) -> None:
        self._attention, self._devices, size = attention, devices, attention.page_size
        excess = CPU_EXCESS if devices[0].platform == "cpu" else GPU_EXCESS
        self.lengths, self.random = (top_k + excess, top_k + 3, 2), np.random.default_rng(0)
        width = -(-self.lengths[0] // size)
        self._tables = np.zeros((SEQUENCES, width), np.int32)
        self._tables[:-1] = 1 + self.random.permutation(self._tables[:-1].size).reshape(-1, width)

    def pool(self, keys: Sequence[np.ndarray]) -> jax.Array:
        """A pool with each sequence's keys. All ones is a NaN, as a page may hold beyond its sequence."""
        empty = self._attention.pool(self._tables.max() + 1, 1, keys[0].shape[1], keys[0].dtype)
        pool = (
            np.full(empty.size * empty.dtype.itemsize, 255, np.uint8).view(empty.dtype).reshape(empty.shape)
        )
        for table, rows in zip(self._tables, keys, strict=False):
            pages, offsets = np.divmod(np.arange(len(rows)), self._attention.page_size)
            padded = np.pad(rows, ((0, 0), (0, empty.shape[-1] - rows.shape[1])))
            pool[table[pages], 0, 0, offsets] = padded.view(empty.dtype)
        return jax.device_put(pool, replicated(self._devices))

    def step(self, decode: bool) -> tuple[Batch, list[tuple[int, int]]]:
        """A step with the last tokens of each sequence, and the sequence and position of each token."""
        counts = (1, 1, 1) if decode else CHUNKS
        tokens = [
            (sequence, position)
            for sequence, (length, count) in enumerate(zip(self.lengths, counts, strict=True))
            for position in range(length - count, length)
        ]
        positions = np.zeros(SEQUENCES if decode else PREFILL_TOKENS, np.int32)
        positions[: len(tokens)] = [position for _, position in tokens]
        starts = np.cumsum([0, *counts, 0], dtype=np.int32)
        return Batch(positions, np.zeros_like(positions), starts, self._tables, decode), tokens  # type: ignore[arg-type]


def check_selector(
    kernel: Selector, heads: int, dim: int, attention: PagedAttention, devices: Sequence[jax.Device]
) -> None:
    """All inputs are small whole numbers, so the scores are exact in any order, and many are tied."""
    contexts, name = Contexts(kernel.top_k, attention, devices), f"the indexer of {heads} heads of {dim}"
    draw: Callable[..., Any] = functools.partial(contexts.random.integers, -2, 3)
    keys = [draw((length, dim)).astype(np.float32) for length in contexts.lengths]
    with blaming(name, devices):
        pool, select = contexts.pool([each.astype(kernel.dtype) for each in keys]), on_each(kernel, devices)
        for batch, tokens in map(contexts.step, (False, True)):
            q, weights = (
                draw((len(batch.positions), heads, *rest)).astype(np.float32) for rest in ([dim], [])
            )
            found = list(results(select(q, weights, pool, batch)))
            for token, (sequence, position) in enumerate(tokens):
                scores = np.maximum(keys[sequence][: position + 1] @ q[token].T, 0) @ weights[token]
                best = np.sort(np.argsort(-scores, kind="stable")[: kernel.top_k])
                for device, chosen in found:
                    visible = ((chosen[token] >= 0) & (chosen[token] <= position)).all()
                    if not (visible and np.array_equal(np.sort(chosen[token, : len(best)]), best)):
                        raise _wrong(name, batch, device)


def check_sparse_attention(
    kernel: SparseAttention,
    heads: int,
    dim: int,
    top_k: int,
    attention: PagedAttention,
    devices: Sequence[jax.Device],
) -> None:
    contexts, name = Contexts(top_k, attention, devices), f"the sparse attention of {heads} heads of {dim}"
    random, scale = contexts.random, SHARPNESS * dim**-0.5
    keys = [
        random.standard_normal((length, dim), np.float32).astype(kernel.dtype) for length in contexts.lengths
    ]
    with blaming(name, devices):
        pool, attend = contexts.pool(keys), on_each(functools.partial(kernel, scale=scale), devices)
        for batch, tokens in map(contexts.step, (False, True)):
            q = random.standard_normal((len(batch.positions), heads, dim), np.float32)
            q = q.astype(kernel.dtype).astype(np.float32)  # a kernel may round them
            chosen = np.zeros((len(q), top_k), np.int32)
            for token, (_, position) in enumerate(tokens):
                chosen[token, : position + 1] = random.permutation(position + 1)[:top_k]
            found = list(results(attend(q, chosen, pool, batch)))
            for token, (sequence, position) in enumerate(tokens):
                rows = keys[sequence][chosen[token, : position + 1]].astype(np.float64)
                scores, values = q[token] @ rows.T * scale, rows[:, : kernel.rank]
                weights = np.exp(scores - scores.max(-1, keepdims=True))
                weights /= weights.sum(-1, keepdims=True)
                # A kernel may round the softmax's weights to the pool's dtype.
                sizes = (weights @ np.abs(values)).max(-1, keepdims=True)
                expected, bounds = weights @ values, (1e-4 + float(jnp.finfo(kernel.dtype).eps)) * sizes
                for device, mixed in found:
                    if not (np.abs(mixed[token] - expected) <= bounds).all():
                        raise _wrong(name, batch, device)


def _wrong(name: str, batch: Batch, device: jax.Device) -> KernelFault:
    return KernelFault(f"{name} is wrong in {'decode' if batch.decode else 'prefill'} on {device}")
