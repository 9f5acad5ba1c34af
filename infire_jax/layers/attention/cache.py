"""A layer's view of the KV cache during one step."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from infire_jax.layers.attention.paged import Batch, PagedAttention


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    pool: Shaped[Array, "pages kv_heads ..."]
    batch: Batch
    kernel: PagedAttention = dataclasses.field(metadata={"static": True})

    def attend(
        self,
        q: Float[Array, "tokens heads dim"],
        k: Float[Array, "tokens kv_heads dim"],
        v: Float[Array, "tokens kv_heads dim"],
        scale: float,
        window: int | None,
    ) -> tuple[Float[Array, "tokens heads dim"], "Cache"]:
        """Add `k` and `v`, and attend causally, to the last `window` positions if that is given."""
        positions = self.batch.positions
        firsts = jnp.maximum(positions + 1 - window, 0) if window else jnp.zeros_like(positions)
        out, pool = self.kernel(q, k, v, self.pool, self.batch, firsts, scale)
        return out, dataclasses.replace(self, pool=pool)
