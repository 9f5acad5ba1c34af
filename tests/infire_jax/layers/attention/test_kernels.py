"""One suite for every paged attention kernel, which it drives only through `pool()` and `__call__`."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from infire_jax.layers.attention.hopper import HopperAttention
from infire_jax.layers.attention.paged import NULL_PAGE, Batch, PagedAttention

BF16, F16, F32 = np.dtype(jnp.bfloat16), np.dtype(np.float16), np.dtype(np.float32)


@dataclasses.dataclass(frozen=True)
class Kernel:
    build: Callable[[], PagedAttention]
    float32: bool = True  # else it rounds the queries and the softmax's weights to the pool's dtype


KERNELS = [
    pytest.param(Kernel(PagedAttention), id="reference"),
    pytest.param(
        Kernel(lambda: HopperAttention(interpret=True), float32=False), id="hopper", marks=pytest.mark.pallas
    ),
]


@pytest.fixture(params=KERNELS)
def kernel(request):
    return request.param


def softmax_attention(q, k, v, scale):
    """One token's result in float64, and the same mean of the values' magnitudes, which scales its error."""
    k, v = (np.repeat(x.astype(np.float64), len(q) // x.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("hd,phd->hp", q.astype(np.float64), k) * scale
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return np.einsum("hp,phd->hd", weights, v), np.einsum("hp,phd->hd", weights, np.abs(v))


class Driver:
    """Plays the engine: hands out shuffled pages of a pool full of NaNs, and checks every step's result."""

    def __init__(self, kernel, *, kv_heads=1, group=2, head_dim=64, dtype=BF16, longest=256, window=None):
        self.attention, self.float32 = kernel.build(), kernel.float32
        self.heads, self.kv_heads, self.head_dim, self.dtype = kv_heads * group, kv_heads, head_dim, dtype
        self.window, self.page_size = window, self.attention.page_size
        self.width = -(-longest // self.page_size) + 1
        self.random = np.random.default_rng(0)
        self.free = list(self.random.permutation(np.arange(1, 4 * self.width)))
        self.pages, self.keys, self.values = {}, {}, {}
        shape = self.attention.pool(4 * self.width, kv_heads, head_dim, dtype)
        # All ones is a NaN in every floating-point format.
        self.pool = jnp.asarray(np.full(shape.size * shape.dtype.itemsize, 255, np.uint8).view(shape.dtype))
        self.pool = self.pool.reshape(shape.shape)
        self.scale = head_dim**-0.5
        self.call = jax.jit(lambda *arguments: self.attention(*arguments, self.scale), donate_argnums=3)

    def prefill(self, counts, *, tokens=None, seqs=None, **options):
        """Add `counts[name]` tokens to each named sequence, in a step padded to `tokens` and `seqs`."""
        return self.step(counts, tokens or sum(counts.values()), seqs or len(counts), False, **options)

    def decode(self, names, *, seqs=None, **options):
        return self.step(dict.fromkeys(names, 1), seqs or len(names), seqs or len(names), True, **options)

    def release(self, name):
        """The next sequence gets these very pages."""
        self.free += reversed(self.pages.pop(name))
        del self.keys[name], self.values[name]

    def first(self, position):
        return max(0, position + 1 - self.window) if self.window else 0

    def step(self, counts, tokens, seqs, decode, *, sharpness=1, poisoned=()):
        # A kernel that rounds its queries is given ones that survive it, so that its bound can be tight.
        q = sharpness * self.random.standard_normal((tokens, self.heads, self.head_dim), np.float32)
        q = q if self.float32 else q.astype(self.dtype).astype(np.float32)
        k, v = self.random.standard_normal((2, tokens, self.kv_heads, self.head_dim)).astype(self.dtype)
        positions, slots, firsts = np.zeros((3, tokens), np.int32)
        starts = np.full(seqs + 1, sum(counts.values()), np.int32)
        tables = np.full((seqs, self.width), NULL_PAGE, np.int32)
        owners = []
        for row, (name, count) in enumerate(counts.items()):
            starts[row] = len(owners)
            pages, keys, values = (x.setdefault(name, []) for x in (self.pages, self.keys, self.values))
            for token in range(len(owners), len(owners) + count):
                page, offset = divmod(len(keys), self.page_size)
                if page == len(pages):
                    pages.append(self.free.pop())
                if name in poisoned:
                    k[token], v[token] = np.nan, np.nan
                positions[token], firsts[token] = len(keys), self.first(len(keys))
                slots[token] = pages[page] * self.page_size + offset
                keys.append(k[token])
                values.append(v[token])
                owners.append(name)
            tables[row, : len(pages)] = pages
            tables[row, : firsts[starts[row]] // self.page_size] = NULL_PAGE  # behind the window

        batch = Batch(positions, slots, starts, tables, decode)
        out, self.pool = self.call(q, k, v, self.pool, batch, firsts)
        out = np.asarray(out)
        assert out.shape == q.shape and out.dtype == np.float32
        assert np.isfinite(out[len(owners) :]).all()
        # Float32 errs in the scores, in proportion to their size. Rounding a weight errs by half a unit in
        # its last place, in the numerator alone or in the denominator too.
        tolerance = 2e-6 * sharpness + (0 if self.float32 else float(jnp.finfo(self.dtype).eps))
        for token, name in enumerate(owners):
            if name not in poisoned:
                seen = slice(firsts[token], positions[token] + 1)
                keys, values = np.stack(self.keys[name][seen]), np.stack(self.values[name][seen])
                expected, size = softmax_attention(q[token], keys, values, self.scale)
                error = np.abs(out[token] - expected) / size.max(-1, keepdims=True)
                assert error.max() <= tolerance, f"position {positions[token]} of {name}"
        return out


@pytest.mark.parametrize(
    ("kv_heads", "group", "head_dim", "dtype"),
    [(2, 3, 64, BF16), (1, 5, 128, F16), (2, 1, 24, BF16), (1, 16, 80, F16), (2, 2, 40, F32)],
    ids=str,
)
def test_a_shape_matches_the_formula_or_is_refused(kernel, kv_heads, group, head_dim, dtype):
    driver = Driver(kernel, kv_heads=kv_heads, group=group, head_dim=head_dim, dtype=dtype)
    unsupported = getattr(driver.attention, "unsupported", None)
    if unsupported and (reason := unsupported(head_dim, group, dtype)):
        with pytest.raises(ValueError, match=reason):
            driver.decode(["a"])
        return
    driver.prefill({"a": 21, "b": 1}, tokens=24, seqs=3)
    driver.decode(["b", "a"], seqs=3)


def test_ragged_chunks_continue_from_cached_context(kernel):
    driver = Driver(kernel)
    driver.prefill({"a": 127, "b": 3}, tokens=136, seqs=4)
    driver.prefill({"c": 63, "a": 70, "b": 1, "d": 2}, tokens=136, seqs=4)
    for _ in range(2):  # c fills a page, then starts the next
        driver.decode(["a", "b", "c", "d"])


@pytest.mark.parametrize("window", [1, 70])
def test_a_window_hides_earlier_tokens_and_needs_none_of_their_pages(kernel, window):
    driver = Driver(kernel, group=1, window=window)
    driver.prefill({"a": 140}, tokens=144, seqs=2)
    driver.prefill({"b": 5, "a": 66}, tokens=144, seqs=2)
    driver.decode(["a", "b"])


def test_nans_of_another_sequence_reach_no_result(kernel):
    driver = Driver(kernel)
    driver.prefill({"a": 3, "broken": 20, "b": 4}, tokens=32, seqs=3, poisoned=["broken"])
    driver.release("broken")
    driver.prefill({"heir": 5, "a": 2}, tokens=32, seqs=3)
    driver.decode(["heir", "b"])


def test_large_scores_do_not_overflow(kernel):
    driver = Driver(kernel, group=1)
    driver.prefill({"a": 150}, sharpness=64)
    driver.decode(["a"], sharpness=64)


def test_a_step_of_padding_alone_is_finite(kernel):
    driver = Driver(kernel)
    driver.prefill({}, tokens=8, seqs=2)
    driver.decode([], seqs=2)


def test_the_pool_has_pages_then_heads(kernel):
    assert kernel.build().pool(7, 3, 64, BF16).shape[:2] == (7, 3)
