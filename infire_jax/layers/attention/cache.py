"""The cache during one step, as an attention layer sees it."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from infire_jax.kernels.attention.paged import Batch, HeadTransform, KVShape, PagedAttention


@dataclasses.dataclass(frozen=True)
class LayerCache:
    pool: Shaped[Array, "pages ..."]
    batch: Batch

    @property
    def live(self) -> Bool[Array, " tokens"]:
        """Which tokens are not padding."""
        return jnp.arange(len(self.batch.positions)) < self.batch.starts[-1]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache(LayerCache):
    """The keys and values of an attention layer."""

    kernel: PagedAttention = dataclasses.field(metadata={"static": True})
    borrowed: bool = dataclasses.field(default=False, metadata={"static": True})  # from an earlier layer

    def attend(
        self,
        q: Float[Array, "tokens heads dim"],
        k: Float[Array, "tokens kv_heads dim"],
        v: Float[Array, "tokens kv_heads dim"],
        scale: float,
        behind: Int[Array, " tokens"] | int | None = None,
        sinks: Float[Array, " heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads dim"], "Cache"]:
        """Add `k` and `v`, and attend causally, to no more than `behind` earlier positions if given.

        A head's sink is one more logit in its softmax. A borrowed cache is never written.
        """
        if self.borrowed:
            return self.attend_borrowed(q, k.dtype, scale, behind, sinks)
        out, pool = self.kernel(q, k, v, self.pool, self.batch, self._firsts(behind), scale, sinks)
        return out, dataclasses.replace(self, pool=pool)

    def attend_borrowed(
        self,
        q: Float[Array, "tokens heads dim"],
        dtype: np.dtype,
        scale: float,
        behind: Int[Array, " tokens"] | int | None = None,
        sinks: Float[Array, " heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads dim"], "Cache"]:
        """Attend to the keys and values, of `dtype`, that an earlier layer has added in this step."""
        firsts = self._firsts(behind)
        out, pool = self.kernel.attend_stored(q, self.pool, dtype, self.batch, firsts, scale, sinks)
        return out, dataclasses.replace(self, pool=pool)

    def fuses(self, shape: KVShape) -> bool:
        return self.batch.decode and not self.borrowed and self.kernel.fuses(shape)

    def attend_fused(
        self,
        terms: Float[Array, "parts rows qkv"],
        transform: HeadTransform,
        scale: float,
        behind: Int[Array, " tokens"] | int | None,
        dtype: np.dtype,
        sinks: Float[Array, " heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads dim"], "Cache"]:
        """Attend from the terms of the QKV matmul, where the cache `fuses`."""
        firsts = self._firsts(behind)
        out, pool = self.kernel.decode_fused(
            terms, transform, self.pool, self.batch, firsts, scale, dtype, sinks
        )
        return out, dataclasses.replace(self, pool=pool)

    def _firsts(self, behind: Int[Array, " tokens"] | int | None) -> Int[Array, " tokens"]:
        positions = self.batch.positions
        return jnp.zeros_like(positions) if behind is None else jnp.maximum(positions - behind, 0)


class Caches(Protocol):
    """The caches of a stage, by a layer's place in it. Each is put back before the next is taken."""

    def __getitem__(self, layer: int) -> LayerCache: ...

    def __setitem__(self, layer: int, cache: LayerCache) -> None: ...
