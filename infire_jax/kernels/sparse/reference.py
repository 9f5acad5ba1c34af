"""The two ops of sparse attention in plain JAX: over pages, and over whole sequences with no cache.

The index score of a key is `sum(weights * relu(q @ key))` over the indexer's heads. A query chooses the
`top_k` keys up to its own with the highest scores, and the earlier key wins a tie.

A row of `chosen` begins with the `min(position + 1, top_k)` chosen positions, in an order of the kernel's
own. The rest of the row are positions that the query can see, so they are safe to read. None counts.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from infire_jax.kernels.attention.paged import Batch, owners_of

QUERIES_AT_ONCE = 32  # each gathers its own keys, so this bounds the temporaries
KEYS_PER_TURN = 2048


@dataclasses.dataclass(frozen=True)
class Selector:
    """The reference choice of tokens, from a pool of index keys in `dtype` that holds this step's too."""

    top_k: int
    dtype: np.dtype

    def __call__(
        self,
        q: Float[Array, "tokens heads dim"],
        weights: Float[Array, "tokens heads"],
        pool: Shaped[Array, "pages 1 1 page_size padded_dim"],
        batch: Batch,
    ) -> Int[Array, "tokens top_k"]:
        turn = min(KEYS_PER_TURN, batch.page_tables.shape[1] * pool.shape[3])

        def for_query(query: tuple[Array, ...]) -> Array:
            q, weights, sequence, position = query

            def read(positions: Array) -> tuple[Array, Array]:
                keys = _read(pool, self.dtype, batch.page_tables, sequence, positions)
                return keys[:, : q.shape[1]], jnp.ones(turn, bool)

            return _choose(q, weights, read, position, self.top_k, turn)

        return _for_each(for_query, q, weights, sequences_of(batch), batch.positions)


@dataclasses.dataclass(frozen=True)
class SparseAttention:
    """The reference attention to chosen tokens, in a latent pool in `dtype` that holds this step's too."""

    rank: int
    dtype: np.dtype

    def __call__(
        self,
        q: Float[Array, "tokens heads dim"],
        chosen: Int[Array, "tokens top_k"],
        pool: Shaped[Array, "pages 1 1 page_size padded_dim"],
        batch: Batch,
        scale: float,
    ) -> Float[Array, "tokens heads rank"]:
        def for_query(query: tuple[Array, ...]) -> Array:
            q, chosen, sequence, position = query
            keys = _read(pool, self.dtype, batch.page_tables, sequence, chosen)
            return _mix(q * scale, keys[:, : q.shape[1]], position, self.rank)

        mixed = _for_each(for_query, q, chosen, sequences_of(batch), batch.positions)
        return jnp.where((jnp.arange(len(q)) < batch.starts[-1])[:, None, None], mixed, 0)


def select_uncached(
    q: Float[Array, "tokens heads dim"],
    weights: Float[Array, "tokens heads"],
    keys: Float[Array, "tokens dim"],
    sequences: Int[Array, "rows length"],
    top_k: int,
) -> Int[Array, "tokens chosen"]:
    """The choice among whole sequences, as places in the rows laid end to end. It has no gradient.

    `sequences` numbers those of each row.
    """
    q, weights, keys = jax.lax.stop_gradient((q, weights, keys))
    length, numbers = sequences.shape[1], sequences.ravel()

    def for_query(query: tuple[Array, ...]) -> Array:
        q, weights, token = query
        first = token // length * length

        def read(places: Array) -> tuple[Array, Array]:
            return keys[first + places], numbers[first + places] == numbers[token]

        sizes = min(top_k, length), min(KEYS_PER_TURN, length)
        return first + _choose(q, weights, read, token - first, *sizes)

    return _for_each(for_query, q, weights, jnp.arange(len(q)))


def attend_uncached(
    q: Float[Array, "tokens heads dim"],
    chosen: Int[Array, "tokens chosen"],
    keys: Float[Array, "tokens dim"],
    positions: Int[Array, " tokens"],
    rank: int,
    scale: float,
) -> Float[Array, "tokens heads rank"]:
    """Attend to what `select_uncached` chose. A backward pass gathers the keys again."""
    keys = keys.astype(jnp.float32)  # first, so that a key's gradient is summed in float32

    def for_query(query: tuple[Array, ...]) -> Array:
        q, chosen, position = query
        return _mix(q * scale, keys[chosen], position, rank)

    return _for_each(jax.checkpoint(for_query), q, chosen, positions)


def sequences_of(batch: Batch) -> Int[Array, " tokens"]:
    tokens = jnp.arange(len(batch.positions))
    return owners_of(batch.starts, tokens)


def _for_each(function: Callable[[tuple[Array, ...]], Array], *queries: Array) -> Array:
    count = len(queries[0])
    if count <= QUERIES_AT_ONCE:
        return jax.vmap(function)(queries)
    # Whole batches only, since a remainder would be compiled apart.
    padding = (0, -count % QUERIES_AT_ONCE)
    padded = tuple(jnp.pad(each, [padding, *[(0, 0)] * (each.ndim - 1)]) for each in queries)
    return jax.lax.map(function, padded, batch_size=QUERIES_AT_ONCE)[:count]


def _read(
    pool: Array, dtype: np.dtype, tables: Array, sequence: Int[Array, ""], positions: Int[Array, " keys"]
) -> Float[Array, "keys padded_dim"]:
    pages, offsets = jnp.divmod(positions, pool.shape[3])
    rows = pool[tables[sequence, pages], 0, 0, offsets]
    return jax.lax.bitcast_convert_type(rows, dtype).astype(jnp.float32)


def _choose(
    q: Float[Array, "heads dim"],
    weights: Float[Array, " heads"],
    read: Callable[[Array], tuple[Float[Array, "keys dim"], Bool[Array, " keys"]]],
    own: Int[Array, ""],
    top_k: int,
    turn: int,
) -> Int[Array, " top_k"]:
    """The best places up to `own`. `read` gives the keys of `turn` places, and which of them are eligible."""

    def add_keys(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        places = index * turn + jnp.arange(turn)
        keys, eligible = read(jnp.minimum(places, own))
        products = jnp.einsum("hd,kd->hk", q, keys.astype(jnp.float32), precision="highest")
        scores = (weights[:, None] * jnp.maximum(products, 0)).sum(0)
        seen = eligible & (places <= own)
        scores = jnp.where(seen, jnp.where(scores == 0, 0, scores), -jnp.inf)  # top_k ranks -0 below 0
        # It also prefers the lower index, and the best so far come first.
        scores, order = jax.lax.top_k(jnp.concatenate([best[0], scores]), top_k)
        return scores, jnp.concatenate([best[1], jnp.where(seen, places, own)])[order]

    none = jnp.full(top_k, -jnp.inf, jnp.float32), jnp.full(top_k, own)
    return jax.lax.fori_loop(0, own // turn + 1, add_keys, none)[1]


def _mix(
    q: Float[Array, "heads dim"], keys: Float[Array, "chosen dim"], position: Int[Array, ""], rank: int
) -> Float[Array, "heads rank"]:
    scores = jnp.einsum("hd,kd->hk", q, keys, precision="highest")
    weights = jax.nn.softmax(jnp.where(jnp.arange(len(keys)) <= position, scores, -jnp.inf))
    return jnp.einsum("hk,kd->hd", weights, keys[:, :rank], precision="highest")
