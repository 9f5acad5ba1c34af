"""The KV cache during one step, as a stage and as one layer sees it."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from infire_jax.layers.attention.paged import Batch, PagedAttention


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    pool: Shaped[Array, "pages kv_heads ..."]
    batch: Batch
    kernel: PagedAttention = dataclasses.field(metadata={"static": True})

    @property
    def live(self) -> Bool[Array, " tokens"]:
        """Which tokens are not padding."""
        return jnp.arange(len(self.batch.positions)) < self.batch.starts[-1]

    def attend(
        self,
        q: Float[Array, "tokens heads dim"],
        k: Float[Array, "tokens kv_heads dim"],
        v: Float[Array, "tokens kv_heads dim"],
        scale: float,
        behind: Int[Array, " tokens"] | int | None = None,
    ) -> tuple[Float[Array, "tokens heads dim"], "Cache"]:
        """Add `k` and `v`, and attend causally, to no more than `behind` earlier positions if given."""
        positions = self.batch.positions
        firsts = jnp.zeros_like(positions) if behind is None else jnp.maximum(positions - behind, 0)
        out, pool = self.kernel(q, k, v, self.pool, self.batch, firsts, scale)
        return out, dataclasses.replace(self, pool=pool)


@dataclasses.dataclass(frozen=True)
class Caches:
    """By a layer's place in its stage. Layers may share an array, so each is put back before the next."""

    kernel: PagedAttention
    pools: list[Array]
    batches: Sequence[Batch]  # of each page table
    seats: Sequence[tuple[int, int]]  # each layer's table and array

    def __getitem__(self, layer: int) -> Cache:
        table, array = self.seats[layer]
        return Cache(self.pools[array], self.batches[table], self.kernel)

    def __setitem__(self, layer: int, cache: Cache) -> None:
        self.pools[self.seats[layer][1]] = cache.pool
