"""The checks of paged attention: three sequences are prefilled in ragged chunks, and decode."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infire_jax.kernels.attention.paged import Batch, HeadTransform, KVShape, PagedAttention
from infire_jax.kernels.checks.launch import KernelFault, blaming, on_each, replicated, results

# Chunks, and the tokens of each. A GPU needs so long a context before its blocks reuse their rings.
CPU_PREFILL, GPU_PREFILL = (2, 48), (32, 512)
SEQUENCES = 4  # the last stays unused
SHARPNESS = 3  # so few keys decide a result that a lost one shows
COMPARED_TOKENS = 6  # of each sequence in a step
FUSED_STEPS, FUSED_PARTS, FUSED_ROWS, EPSILON = 3, 3, 8, 0.25


class Conversation:
    """Random steps of three sequences, and their right answers. The second sequence has a window."""

    def __init__(self, shape: KVShape, page_size: int, chunks: int, chunk: int) -> None:
        self._shape, self._page_size, self._window = shape, page_size, chunk // 5
        self._random = np.random.default_rng(0)
        width = chunks * chunk // page_size + 1
        self.pages = SEQUENCES * width + 1
        self._tables = self._random.permutation(np.arange(1, self.pages, dtype=np.int32)).reshape(-1, width)
        self._history = np.zeros((3, 2, shape.kv_heads, chunks * chunk, shape.head_dim), np.float32)
        self._lengths = [0, 0, 0]
        # From next to no weight to most of it, after a short context or a long one.
        sinks = np.linspace(4 * SHARPNESS, -1, shape.kv_heads * shape.group).astype(shape.dtype)
        self.sinks = sinks if shape.sinks else None

    def step(
        self, counts: Sequence[int], size: int, decode: bool, heads: np.ndarray | None = None
    ) -> tuple[tuple[np.ndarray, ...], Batch]:
        """`q`, `k`, `v` and `firsts`, and the batch that adds so many tokens to each sequence.

        `heads` gives those of `q`, `k` and `v` in turn, which are otherwise drawn here.
        """
        shape, dim = self._shape, self._shape.head_dim
        q = SHARPNESS * self._random.standard_normal((size, shape.kv_heads * shape.group, dim), np.float32)
        kv = self._random.standard_normal((2, size, shape.kv_heads, dim), np.float32).astype(shape.dtype)
        if heads is not None:
            q, kv[0], kv[1] = np.split(heads, [q.shape[1], q.shape[1] + shape.kv_heads], axis=1)
        if shape.rank:
            kv[1] = kv[0]
        positions, slots, firsts = np.zeros((3, size), np.int32)
        starts = np.cumsum([0, *counts, 0], dtype=np.int32)
        for sequence, count in enumerate(counts):
            span, new = slice(*starts[sequence : sequence + 2]), self._lengths[sequence] + np.arange(count)
            pages, offsets = np.divmod(new, self._page_size)
            positions[span], slots[span] = new, self._tables[sequence, pages] * self._page_size + offsets
            firsts[span] = np.maximum(new + 1 - self._window, 0) if sequence == 1 else 0
            self._history[sequence][:, :, new] = kv[:, span].swapaxes(1, 2)
            self._lengths[sequence] += count
        q = q.astype(shape.dtype).astype(np.float32)  # a kernel may round them
        batch = Batch(positions, slots, starts, self._tables, decode)  # type: ignore[arg-type]
        return (q, kv[0], kv[1, ..., : shape.rank], firsts), batch

    def answers(
        self, q: np.ndarray, firsts: np.ndarray, batch: Batch
    ) -> tuple[list[int], np.ndarray, np.ndarray]:
        """Some tokens of a step, their results, and how far off each may be."""
        shape, starts, tokens, answers = self._shape, np.asarray(batch.starts), [], []
        for sequence, length in enumerate(self._lengths):
            history = self._history[sequence, :, :, :length].astype(np.float64)
            spread = np.linspace(starts[sequence], starts[sequence + 1] - 1, COMPARED_TOKENS).astype(int)
            for token in sorted(set(spread)):
                keys, values = history[:, :, firsts[token] : int(batch.positions[token]) + 1]
                values = values[..., : shape.rank]
                scores = q[token].reshape(shape.kv_heads, shape.group, -1) @ keys.mT * shape.head_dim**-0.5
                totals = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
                if self.sinks is not None:
                    totals = np.logaddexp(totals, self.sinks.astype(np.float64).reshape(totals.shape))
                weights = np.exp(scores - totals)
                tokens.append(token)
                answers.append([weights @ values, weights @ np.abs(values)])
        expected, sizes = np.array(answers).swapaxes(0, 1).reshape(2, len(tokens), q.shape[1], -1)
        # A kernel may round the softmax's weights to the pool's dtype.
        return tokens, expected, (1e-4 + float(jnp.finfo(shape.dtype).eps)) * sizes.max(-1, keepdims=True)


def check_attention(attention: PagedAttention, shape: KVShape, devices: Sequence[jax.Device]) -> None:
    chunks, chunk = CPU_PREFILL if devices[0].platform == "cpu" else GPU_PREFILL
    conversation = Conversation(shape, attention.page_size, chunks, chunk)
    kind = "latent attention" if shape.rank else "attention"
    kernel = f"the {attention.name} {kind} of {shape.kv_heads}x{shape.group} heads of {shape.head_dim}"
    ragged = (chunk * 3 // 4 + 1, chunk // 8 + 1, 1)
    with blaming(kernel, devices):
        pool = stale_pool(attention, shape, conversation.pages, devices)
        attend = on_each(with_options(attention, scale=shape.head_dim**-0.5), devices)
        for index in range(chunks + 1):
            decode = index == chunks
            counts, size = ((1, 1, 1), SEQUENCES) if decode else (ragged, chunk)
            (q, k, v, firsts), batch = conversation.step(counts, size, decode)
            out, pool = attend(q, k, v, pool, batch, firsts, conversation.sinks)
            found = list(results(out))
            if 0 < index < chunks - 1:
                continue
            tokens, expected, bounds = conversation.answers(q, firsts, batch)
            for device, mixed in found:
                if not (np.abs(mixed[tokens] - expected) <= bounds).all():
                    raise KernelFault(f"{kernel} is wrong in {'decode' if decode else 'prefill'} on {device}")


def with_options(attend: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`attend` as a function of its arrays alone, of which the sinks come last."""
    return lambda *arrays: attend(*arrays[:-1], sinks=arrays[-1], **options)


def stale_pool(
    attention: PagedAttention, shape: KVShape, pages: int, devices: Sequence[jax.Device]
) -> jax.Array:
    empty = attention.pool(pages, shape.kv_heads, shape.head_dim, shape.dtype)
    # All ones is a NaN in every format, as a page may hold beyond the end of its sequence.
    stale = np.full(empty.size * empty.dtype.itemsize, 255, np.uint8).view(empty.dtype)
    return jax.device_put(stale.reshape(empty.shape), replicated(devices))


def check_fused_decode(attention: PagedAttention, shape: KVShape, devices: Sequence[jax.Device]) -> None:
    """Decode from the first token on, so that every key that the kernel writes weighs on a result."""
    conversation, random = Conversation(shape, attention.page_size, 1, 10), np.random.default_rng(0)
    kernel = f"the {attention.name} fused decode of {shape.kv_heads}x{shape.group} heads of {shape.head_dim}"
    with blaming(kernel, devices):
        pool = stale_pool(attention, shape, conversation.pages, devices)
        options = {
            "scale": shape.head_dim**-0.5,
            "dtype": shape.dtype if shape.dtype == jnp.bfloat16 else np.float32,
        }
        attend = on_each(with_options(attention.decode_fused, **options), devices)
        for _ in range(FUSED_STEPS):
            transform, projected, heads, gains = draw_heads(random, shape)
            (q, _, _, firsts), batch = conversation.step((1, 1, 1), SEQUENCES, True, heads)
            terms = random.standard_normal((FUSED_PARTS, FUSED_ROWS, projected.shape[1]), np.float32)
            terms[0, :SEQUENCES] = projected - terms[1:, :SEQUENCES].sum(0)
            out, pool = attend(terms, transform, pool, batch, firsts, conversation.sinks)
            tokens, expected, bounds = conversation.answers(q, firsts, batch)
            expected = expected * gains[tokens]
            bounds = bounds + float(jnp.finfo(out.dtype).eps) * np.abs(expected)
            for device, mixed in results(out):
                if not (np.abs(mixed[tokens].astype(np.float32) - expected) <= bounds).all():
                    raise KernelFault(f"{kernel} is wrong on {device}")


def draw_heads(
    random: np.random.Generator, shape: KVShape
) -> tuple[HeadTransform, np.ndarray, np.ndarray, np.ndarray]:
    """A transform, the projections that it takes, the heads that it gives, and the gains of the gates."""
    dim, form, heads = shape.head_dim, shape.form, (shape.kv_heads * shape.group, shape.kv_heads)
    rotated = form.rotated or dim
    angles = random.uniform(0, 2 * np.pi, (SEQUENCES, 1, 1, rotated // 2))
    cos, sin = np.cos(angles), np.sin(angles) * [[-1], [1]]
    drawn = random.uniform(0.5, 2, (2, dim)) - form.norm_offset
    norms = tuple(drawn.astype(shape.dtype)) if shape.normalised else ()
    weights = np.repeat(np.array(norms, np.float64) + form.norm_offset, heads, axis=0) if norms else 1

    def rotate(x: np.ndarray, way: int) -> np.ndarray:
        halves = x[..., :rotated].reshape(SEQUENCES, -1, 2, rotated // 2)
        start = (halves * cos + way * halves[:, :, ::-1] * sin).reshape(SEQUENCES, -1, rotated)
        return np.concatenate([start, x[..., rotated:]], axis=-1)

    def mean_square(x: np.ndarray) -> np.ndarray:
        return (x * x).mean(-1, keepdims=True)

    def normalise(x: np.ndarray) -> np.ndarray:
        return x / np.sqrt(mean_square(x) + EPSILON)

    # Queries and keys are worked back from rounded results, so that no kernel can round one the other way.
    turned = rotate(normalise(random.standard_normal((SEQUENCES, sum(heads), dim))) * weights, 1).astype(
        shape.dtype
    )
    projected = rotate(turned.astype(np.float64), -1) / weights
    if norms:
        projected *= np.sqrt(EPSILON / (1 - mean_square(projected)))
    q, k = np.split(projected, [heads[0]], axis=1)
    v = k if form.values_from_keys else random.standard_normal(k.shape).astype(shape.dtype).astype(np.float64)
    values = (normalise(v) if form.values_normalised else v).astype(shape.dtype)
    gates = random.standard_normal(q.shape)
    parts = [np.stack([q, gates], axis=2) if form.gated else q, k, *([] if form.values_from_keys else [v])]
    return (
        HeadTransform(cos.astype(np.float32), sin.astype(np.float32), norms, EPSILON, form),  # type: ignore[arg-type]
        np.concatenate([part.reshape(SEQUENCES, -1) for part in parts], axis=1),
        np.concatenate([turned, values], axis=1),
        1 / (1 + np.exp(-gates)) if form.gated else np.ones_like(q),
    )
