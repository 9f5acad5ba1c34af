"""The cache during one step, as a layer sees it: keys and values, or a recurrent state."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int, Shaped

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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StateCache(LayerCache):
    """The state of a recurrent layer. Its bits fill the start of a page, whatever the pool's dtype."""

    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})  # heads, and numbers for each
    page_size: int = dataclasses.field(metadata={"static": True})

    def scan(self, step: Callable[[Array, Any], tuple[Array, Any]], inputs: Any) -> tuple[Any, "StateCache"]:
        """Apply `step(state, input) -> (state, output)` to each token. A sequence starts from zeros.

        Tokens go in order, since a sequence may start from a page that another fills in the same step.
        """
        batch, size = self.batch, self.page_size
        tokens = jnp.arange(len(batch.positions))
        sequences = jnp.searchsorted(batch.starts[1:-1], tokens, side="right", method="compare_all")
        sources = batch.page_tables[sequences, jnp.maximum(batch.positions - 1, 0) // size]

        def advance(pool: Array, token: tuple[Any, ...]) -> tuple[Array, Any]:
            position, source, target, given = token
            state, output = step(jnp.where(position > 0, read_state(pool, source, self.shape), 0), given)
            return write_state(pool, target, state), output

        each = (batch.positions, sources, batch.slots // size, inputs)
        pool, outputs = jax.lax.scan(advance, self.pool, each)
        return outputs, dataclasses.replace(self, pool=pool)


def read_state(pool: Array, page: Int[Array, ""], shape: tuple[int, int]) -> Float32[Array, "heads size"]:
    return pool[page, : 4 * math.prod(shape) // pool.dtype.itemsize].view(jnp.float32).reshape(shape)


def write_state(pool: Array, page: Int[Array, ""], state: Float32[Array, "heads size"]) -> Array:
    return jax.lax.dynamic_update_slice(pool, state.reshape(1, -1).view(pool.dtype), (page, 0))


class Caches(Protocol):
    """The caches of a stage, by a layer's place in it. Each is put back before the next is taken."""

    def __getitem__(self, layer: int) -> LayerCache: ...

    def __setitem__(self, layer: int, cache: LayerCache) -> None: ...
