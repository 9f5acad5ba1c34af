"""Attention over whole sequences, with no cache. It is plain JAX, so it can be differentiated."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Bool, Float, Int

from infire_jax.kernels.attention.paged import KVShape

QUERIES_AT_ONCE = 512  # so that the scores in memory grow with the length, and not with its square


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Uncached:
    """A stand-in for a layer's `Cache`. The layer sees the rows of the batch end to end."""

    sequences: Int[Array, "batch tokens"]  # numbered from 1 within each row; padding is 0
    positions: Int[Array, "batch tokens"]
    # The keys and values of the layer that returned this, for a later layer that borrows them.
    kv: tuple[Float[Array, "tokens kv_heads dim"], Float[Array, "tokens kv_heads dim"]] | None = None

    @classmethod
    def of(cls, mask: Int[Array, "batch tokens"]) -> "Uncached":
        """Build one from a mask: 0 is padding, and a new sequence begins where any other value changes."""
        live, places = mask != 0, jnp.arange(mask.shape[1])
        latest = jnp.take_along_axis(mask, jax.lax.cummax(jnp.where(live, places, 0), axis=1), axis=1)
        begins = live & (mask != jnp.pad(latest[:, :-1], ((0, 0), (1, 0))))
        counts = live.cumsum(1, jnp.int32)
        positions = counts - jax.lax.cummax(jnp.where(begins, counts, 0), axis=1)
        return cls(begins.cumsum(1, jnp.int32) * live, positions * live)

    @property
    def live(self) -> Bool[Array, " tokens"]:
        return self.sequences.ravel() > 0

    def fuses(self, shape: KVShape) -> bool:
        return False

    def attend(
        self,
        q: Float[Array, "tokens heads dim"],
        k: Float[Array, "tokens kv_heads dim"],
        v: Float[Array, "tokens kv_heads dim"],
        scale: float,
        behind: Int[Array, " tokens"] | int | None = None,
        sinks: Float[Array, " heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads dim"], "Uncached"]:
        """Attend as `Cache.attend` does."""
        return dataclasses.replace(self, kv=(k, v)).attend_borrowed(q, k.dtype, scale, behind, sinks)

    def attend_borrowed(
        self,
        q: Float[Array, "tokens heads dim"],
        dtype: np.dtype,
        scale: float,
        behind: Int[Array, " tokens"] | int | None = None,
        sinks: Float[Array, " heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads dim"], "Uncached"]:
        """Attend as `Cache.attend_borrowed` does."""
        if self.kv is None:
            raise ValueError(
                "a layer that borrows keys and values needs the `Uncached` that its source returned"
            )
        (k, v), (rows, length) = self.kv, self.positions.shape
        precision = None if dtype == jnp.bfloat16 else "highest"
        q = rearrange(q * scale, "(b t) (kv group) d -> t b kv group d", b=rows, kv=k.shape[1])
        k, v = (rearrange(part.astype(jnp.float32), "(b t) kv d -> b kv t d", b=rows) for part in (k, v))
        firsts = self.positions.ravel() - (length if behind is None else behind)

        def from_place(queries: tuple[Array, ...]) -> Array:
            q, sequence, first, last = queries
            seen = (self.sequences == sequence) & (self.positions >= first) & (self.positions <= last)
            scores = jnp.einsum("bkgd,bktd->bkgt", q, k, precision=precision)
            scores = jnp.where(seen[:, None, None], scores, -jnp.inf)
            if sinks is not None:
                logits = sinks.astype(jnp.float32).reshape(*scores.shape[1:3], 1)
                scores = jnp.concatenate([scores, jnp.broadcast_to(logits, (rows, *logits.shape))], axis=-1)
            weights = jax.nn.softmax(scores)[..., :length]
            return jnp.einsum("bkgt,bktd->bkgd", weights, v, precision=precision)

        # Padding sees the padding of its row, so every query has a key.
        bounds = (
            each.reshape(rows, length).T[..., None] for each in (self.sequences, firsts, self.positions)
        )
        if length <= QUERIES_AT_ONCE:
            mixed = jax.vmap(from_place)((q, *bounds))
        else:
            mixed = jax.lax.map(jax.checkpoint(from_place), (q, *bounds), batch_size=QUERIES_AT_ONCE)
        return rearrange(mixed, "t b kv group d -> (b t) (kv group) d"), self
