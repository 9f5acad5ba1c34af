"""Paged attention in plain JAX. It is the reference, and each kernel overrides what it speeds up."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float, Int, Shaped

NULL_PAGE = 0  # never given to a sequence: padding writes here, and unused table entries point here


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Where the tokens of one step belong. Each sequence's tokens are adjacent, in order of position.

    Used sequences come first. Padding tokens follow the last of them, with position 0 and a slot in the
    null page; their outputs are finite and mean nothing. Unused sequences have no tokens.
    """

    positions: Int[Array, " tokens"]
    slots: Int[Array, " tokens"]  # page * page_size + offset
    starts: Int[Array, " seqs+1"]  # sequence s has the tokens starts[s] to starts[s + 1]
    page_tables: Int[Array, "seqs pages"]
    decode: bool = dataclasses.field(metadata={"static": True})  # token i is the only one of sequence i


@dataclasses.dataclass(frozen=True)
class PagedAttention:
    """Runs anywhere. It gathers the pages that it reads, which is slow.

    A page may hold stale keys and values, even NaNs, beyond a sequence's end: they never reach a result.
    """

    page_size: int = 16

    @property
    def name(self) -> str:
        return "reference"

    def pool(self, pages: int, kv_heads: int, head_dim: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        """One layer's keys and values. Axis 0 is pages and axis 1 is heads, whatever the kernel.

        They are held as integers, since XLA's CPU back end copies a whole bfloat16 array to update it.
        """
        bits = np.dtype(f"uint{8 * dtype.itemsize}")
        return jax.ShapeDtypeStruct((pages, kv_heads, 2, self.page_size, head_dim), bits)

    def __call__(
        self,
        q: Float[Array, "tokens heads dim"],
        k: Float[Array, "tokens kv_heads dim"],
        v: Float[Array, "tokens kv_heads dim"],
        pool: Shaped[Array, "pages kv_heads ..."],
        batch: Batch,
        firsts: Int[Array, " tokens"],
        scale: float,
    ) -> tuple[Float[Array, "tokens heads dim"], Shaped[Array, "pages kv_heads ..."]]:
        """Store `k` and `v`, then attend from each token to positions `firsts` up to its own.

        `q` and the result are float32, and `k` and `v` have the pool's dtype. `firsts` is 0 but for a
        sliding window, and never falls within a sequence. The pool is updated in place when donated.
        """
        pool = self.store(k, v, pool, batch)
        return self.attend(q, pool, k.dtype, batch, firsts, scale), pool

    def store(self, k: Array, v: Array, pool: Array, batch: Batch) -> Array:
        entries = jax.lax.bitcast_convert_type(jnp.stack([k, v], axis=2), pool.dtype)
        return pool.at[batch.slots // self.page_size, :, :, batch.slots % self.page_size].set(entries)

    def attend(self, q: Array, pool: Array, dtype: np.dtype, batch: Batch, firsts: Array, scale: float) -> Array:
        """An online softmax over one page of every token at a time, as far as the longest sequence."""
        sequences = jnp.searchsorted(batch.starts[1:-1], jnp.arange(len(q)), side="right", method="compare_all")
        grouped = rearrange(q * scale, "t (kv group) d -> t kv group d", kv=pool.shape[1])

        def add_page(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, out = state
            positions = index * self.page_size + jnp.arange(self.page_size)
            seen = (positions >= firsts[:, None]) & (positions <= batch.positions[:, None])
            page = jax.lax.bitcast_convert_type(pool[batch.page_tables[sequences, index]], dtype)
            page = jnp.where(seen[:, None, None, :, None], page.astype(jnp.float32), 0)
            scores = jnp.einsum("tkgd,tkpd->tkgp", grouped, page[:, :, 0], precision="highest")
            scores = jnp.where(seen[:, None, None], scores, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            mixed = jnp.einsum("tkgp,tkpd->tkgd", weights, page[:, :, 1], precision="highest")
            return new_peak, total * decay + weights.sum(-1, keepdims=True), out * decay + mixed

        total = jnp.zeros((*grouped.shape[:-1], 1), jnp.float32)
        empty = (total + jnp.finfo(jnp.float32).min, total, jnp.zeros_like(grouped))
        _, total, out = jax.lax.fori_loop(0, batch.positions.max() // self.page_size + 1, add_page, empty)
        used = jnp.arange(len(q)) < batch.starts[-1]
        return jnp.where(used[:, None, None], rearrange(out / total, "t kv group d -> t (kv group) d"), 0)
