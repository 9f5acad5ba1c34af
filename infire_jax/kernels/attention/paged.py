"""Paged attention in plain JAX. It is the reference, and each kernel overrides what it speeds up."""

import dataclasses
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float, Int, Shaped

from infire_jax.kernels.cache_op import CacheOp, Kernel

NULL_PAGE = 0  # never given to a sequence: padding writes here, and unused table entries point here

# A turn of the reference's loop costs a GPU several launches and a wait for the host, so it takes many keys.
KEYS_PER_TURN = 256
GATHERED_KEYS = 16_384  # over all tiles, which bounds the temporaries
LARGEST_TILE = 128  # tokens


@dataclasses.dataclass(frozen=True)
class HeadForm:
    """How a layer's heads depart from plain queries, keys and values. Only a fused decode needs to know."""

    rotated: int | None = None  # RoPE turns only so many leading numbers of a head
    norm_offset: float = 0.0  # added to the weights of the norms
    values_normalised: bool = False  # by an RMS norm without weights
    values_from_keys: bool = False  # the keys' projection is also the values', which have none of their own
    gated: bool = False  # each query is followed by a gate, whose sigmoid weighs the head's result


@dataclasses.dataclass(frozen=True)
class KVShape:
    """What one device caches for a token in one layer, and how many query heads read each KV head."""

    kv_heads: int
    group: int
    head_dim: int
    dtype: np.dtype
    rank: int | None = None  # in a latent cache, the leading part of a key that is also the value
    normalised: bool = False  # whether each head of queries and keys has a learned norm
    sinks: bool = False  # whether each query head has a learned sink
    form: HeadForm = HeadForm()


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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeadTransform:
    """What turns projections into queries and keys: an RMS norm of each head if it has `norms`, then RoPE."""

    cos: Float[Array, "tokens 1 1 rotated/2"]
    sin: Float[Array, "tokens 1 2 rotated/2"]  # negated for the first half
    norms: tuple[Float[Array, " dim"], ...] = ()  # the weights of the queries, and of the keys
    epsilon: float = dataclasses.field(default=0.0, metadata={"static": True})  # of every norm
    form: HeadForm = dataclasses.field(default=HeadForm(), metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class PagedAttention:
    """The reference paged attention, which runs anywhere. It gathers the pages that it reads, which is slow.

    A page may hold stale keys and values, even NaNs, beyond a sequence's end: they never reach a result.

    With a `rank` the cache is latent: a token's value is the first `rank` numbers of its key, so only the
    key is held, and `v` and the results are that wide.
    """

    page_size: int = 16
    rank: int | None = dataclasses.field(default=None, kw_only=True)
    fused: bool = dataclasses.field(default=False, kw_only=True)  # whether to use `decode_fused` where it can
    # The kernels that the registry chose for the model's other ops on this pool.
    op_kernels: tuple[tuple[CacheOp[Any], Any], ...] = dataclasses.field(default=(), kw_only=True)

    @property
    def name(self) -> str:
        return "reference"

    @property
    def parts(self) -> int:
        """The vectors that a page holds for each token and head."""
        return 1 if self.rank else 2

    def kernel_for(self, op: CacheOp[Kernel]) -> Kernel:
        """The kernel of another op on this pool. Beside the reference, that is by default its reference."""
        if op in (chosen := dict(self.op_kernels)):
            return cast(Kernel, chosen[op])
        if type(self) is not PagedAttention:
            raise LookupError(f"no kernel was chosen for {op}, which its layer must list in `cache_ops`")
        return op.reference(self)

    def pool(self, pages: int, kv_heads: int, head_dim: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        """One layer's keys and values. Axis 0 is pages and axis 1 is heads, whatever the kernel.

        They are held as integers, since XLA's CPU back end copies a whole bfloat16 array to update it.
        """
        bits = np.dtype(f"uint{8 * dtype.itemsize}")
        return jax.ShapeDtypeStruct((pages, kv_heads, self.parts, self.page_size, head_dim), bits)

    def allocate(self, pool: jax.ShapeDtypeStruct) -> Shaped[Array, "pages kv_heads ..."]:
        return jnp.zeros(pool.shape, pool.dtype)

    def read_pages(self, pool: Array, pages: Int[Array, " n"]) -> Shaped[Array, "n kv_heads 2 page dim"]:
        """Keys and then values, token by token, however the kernel arranges a page.

        A latent cache gives the two halves of each key in their place.
        """
        return rearrange(pool[pages], "n h parts t (cut d) -> n h (parts cut) t d", cut=2 // self.parts)

    def write_pages(
        self, pool: Array, pages: Int[Array, " n"], block: Shaped[Array, "n kv_heads 2 page dim"]
    ) -> Array:
        block = rearrange(block, "n h (parts cut) t d -> n h parts t (cut d)", parts=self.parts)
        return pool.at[pages].set(block)

    def __call__(
        self,
        q: Float[Array, "tokens heads dim"],
        k: Float[Array, "tokens kv_heads dim"],
        v: Float[Array, "tokens kv_heads dim"],
        pool: Shaped[Array, "pages kv_heads ..."],
        batch: Batch,
        firsts: Int[Array, " tokens"],
        scale: float,
        sinks: Float[Array, " heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads dim"], Shaped[Array, "pages kv_heads ..."]]:
        """Store `k` and `v`, then attend from each token to positions `firsts` up to its own.

        `q` and the result are float32, and `k` and `v` have the pool's dtype. `firsts` is 0 but for a
        window or a chunk, and never falls within a sequence. The pages before it are not read. The pool is
        updated in place when donated. A head's sink is one more logit in its softmax, which is not scaled and
        whose value is zero.
        """
        pool = self.store(k, v, pool, batch)
        return self.attend_stored(q, pool, k.dtype, batch, firsts, scale, sinks)

    def attend_stored(
        self,
        q: Float[Array, "tokens heads dim"],
        pool: Shaped[Array, "pages kv_heads ..."],
        dtype: np.dtype,
        batch: Batch,
        firsts: Int[Array, " tokens"],
        scale: float,
        sinks: Float[Array, " heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads dim"], Shaped[Array, "pages kv_heads ..."]]:
        """A call on a pool that holds this step's keys and values already, in `dtype`."""
        return self.attend(q, pool, dtype, batch, firsts, scale, sinks), pool

    def fuses(self, shape: KVShape) -> bool:
        """Whether `decode_fused` takes such heads. The reference leaves those steps to the layer."""
        return False

    def decode_fused(
        self,
        terms: Float[Array, "parts rows qkv"],
        transform: HeadTransform,
        pool: Shaped[Array, "pages kv_heads ..."],
        batch: Batch,
        firsts: Int[Array, " tokens"],
        scale: float,
        dtype: np.dtype,
        sinks: Float[Array, " heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads dim"], Shaped[Array, "pages kv_heads ..."]]:
        """A call on the transformed sum of `terms`, with its result in `dtype`. Further rows are not read."""
        raise NotImplementedError(f"{self.name} attention fuses nothing")

    def store(self, k: Array, v: Array, pool: Array, batch: Batch) -> Array:
        entries = jax.lax.bitcast_convert_type(jnp.stack([k, v][: self.parts], axis=2), pool.dtype)
        return pool.at[batch.slots // self.page_size, :, :, batch.slots % self.page_size].set(entries)

    def attend(
        self,
        q: Array,
        pool: Array,
        dtype: np.dtype,
        batch: Batch,
        firsts: Array,
        scale: float,
        sinks: Array | None = None,
    ) -> Array:
        """An online softmax over a few pages of every tile at a time, as far as the longest span."""
        sequences, tokens, places = _cut_into_tiles(batch)
        grouped = rearrange((q * scale)[tokens], "n t (kv group) d -> n kv t group d", kv=pool.shape[1])
        firsts, lasts = firsts[tokens][..., None], batch.positions[tokens][..., None]
        first_pages, last_pages = firsts[:, 0] // self.page_size, lasts[:, -1] // self.page_size
        keys = min(KEYS_PER_TURN, GATHERED_KEYS // len(tokens))
        stride = max(min(keys // self.page_size, batch.page_tables.shape[1]), 1)

        def add_pages(turn: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, out = state
            indices = first_pages + turn * stride + jnp.arange(stride)
            positions = indices[:, :1] * self.page_size + jnp.arange(stride * self.page_size)
            seen = (positions[:, None] >= firsts) & (positions[:, None] <= lasts)
            pages = pool[batch.page_tables[sequences[:, None], jnp.minimum(indices, last_pages)]]
            pages = rearrange(
                jax.lax.bitcast_convert_type(pages, dtype), "n i kv parts p d -> parts n kv (i p) d"
            )
            pages = jnp.where(seen.any(1)[:, None, :, None], pages.astype(jnp.float32), 0)
            k, v = pages[0], pages[-1, ..., : self.rank]
            scores = jnp.einsum("nktgd,nkpd->nktgp", grouped, k, precision="highest")
            scores = jnp.where(seen[:, None, :, None], scores, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            mixed = jnp.einsum("nktgp,nkpd->nktgd", weights, v, precision="highest")
            return new_peak, total * decay + weights.sum(-1, keepdims=True), out * decay + mixed

        total = jnp.zeros((*grouped.shape[:-1], 1), jnp.float32)
        empty = (total + jnp.finfo(jnp.float32).min, total, jnp.zeros_like(grouped[..., : self.rank]))
        if sinks is not None:  # as if a key of value zero had been seen already
            logits = sinks.astype(jnp.float32).reshape(pool.shape[1], 1, -1, 1)
            empty = (total + logits, total + 1, empty[2])
        turns = (last_pages - first_pages).max() // stride + 1
        _, total, out = jax.lax.fori_loop(0, turns, add_pages, empty)
        out = rearrange(out / total, "n kv t group d -> (n t) (kv group) d")[places]
        return jnp.where((jnp.arange(len(q)) < batch.starts[-1])[:, None, None], out, 0)


def owners_of(starts: Int[Array, " runs+1"], places: Int[Array, " n"]) -> Int[Array, " n"]:
    """The run in which each place lies. One beyond the end counts as the last run's."""
    return jnp.searchsorted(starts[1:-1], places, side="right", method="compare_all")


def _cut_into_tiles(batch: Batch) -> tuple[Int[Array, " n"], Int[Array, "n size"], Int[Array, " tokens"]]:
    """Tiles of adjacent tokens of one sequence, which share the pages that are gathered for them.

    Returns each tile's sequence and tokens, and each token's place in the tiles laid end to end. Spare
    places repeat a sequence's last token, and the size is such that at most half of the places are spare.
    """
    count, seqs, starts = len(batch.positions), len(batch.page_tables), batch.starts
    size = min(max(count // seqs, 1), LARGEST_TILE)
    tile, token = jnp.arange((count + seqs * (size - 1)) // size), jnp.arange(count)
    tile_starts = jnp.cumulative_sum(-(-jnp.diff(starts) // size), include_initial=True)
    sequences = owners_of(tile_starts, tile)
    tokens = (starts[sequences] + (tile - tile_starts[sequences]) * size)[:, None] + jnp.arange(size)
    owners = owners_of(starts, token)
    places = tile_starts[owners] * size + token - starts[owners]
    return sequences, jnp.minimum(tokens, starts[sequences + 1, None] - 1), places
