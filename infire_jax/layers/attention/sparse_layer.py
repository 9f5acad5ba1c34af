"""Sparse latent attention, in which each query attends only to the earlier tokens that an indexer chooses."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float, Int

from infire_jax.kernels.attention.paged import KVShape
from infire_jax.kernels.cache_op import CacheOp
from infire_jax.kernels.repeatable import scaled, settled, total
from infire_jax.kernels.sparse.ops import SelectOp, SparseAttentionOp, store
from infire_jax.kernels.sparse.reference import attend_uncached, select_uncached
from infire_jax.layers.attention.cache import Cache
from infire_jax.layers.attention.latent_layer import EPSILON, LatentConfig, LatentProjections
from infire_jax.layers.attention.uncached import Uncached
from infire_jax.layers.linear import Deferred, Linear
from infire_jax.layers.norm import RMSNorm
from infire_jax.layers.paired_cache import PairedCache
from infire_jax.layers.rope import Rotation
from infire_jax.layers.stored import Stored
from infire_sharding import Axis, Partition


@dataclasses.dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    heads: int
    dim: int
    top_k: int


class LayerNorm(RMSNorm):
    def __init__(self, name: str, size: int, epsilon: float) -> None:
        super().__init__(name, size, epsilon)
        self.bias: nnx.Param[Any] = nnx.Param(Stored((f"{name}.bias",), (Axis(size),)))

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        centred = x - scaled(total(x), 1 / x.shape[-1])
        return settled(super().__call__(centred)) + self.bias.get_value().astype(jnp.float32)


class Indexer(nnx.Module):
    """Chooses each query's tokens, with small heads that share one key. Every device has all of it.

    The published scores have two more factors, which are positive constants and so change no choice.
    """

    def __init__(
        self, name: str, config: IndexerConfig, query_rank: int, hidden: Axis, kv_heads: Axis
    ) -> None:
        self.config, self.kv_heads = config, kv_heads
        self.queries = Linear({f"{name}.wq_b": Axis(config.heads * config.dim)}, Axis(query_rank))
        self.keys = Linear({f"{name}.wk": Axis(config.dim)}, hidden)
        self.norm = LayerNorm(f"{name}.k_norm", config.dim, EPSILON)
        self.weights = Linear({f"{name}.weights_proj": Axis(config.heads)}, hidden)

    @property
    def kv_shape(self) -> KVShape:
        return KVShape(1, self.config.heads, self.config.dim, self.keys.dtype, self.config.dim)

    @property
    def op(self) -> SelectOp:
        return SelectOp(self.config.heads, self.config.dim, self.config.top_k, self.keys.dtype)

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        low: Float[Array, "tokens query_rank"],
        rotate: Rotation,
        cache: PairedCache | Uncached,
    ) -> tuple[Int[Array, "tokens top_k"], PairedCache | Uncached]:
        (q,), (k,), (weights,) = self.queries(low), self.keys(x), self.weights(x)
        # Unlike in attention, the part of a head that turns comes first.
        q = rotate(rearrange(q, "t (h d) -> t h d", d=self.config.dim))
        k = rotate(self.norm(k)[:, None])[:, 0].astype(self.keys.dtype)
        if isinstance(cache, Uncached):
            return select_uncached(q, weights, k, cache.sequences, self.config.top_k), cache
        index = _with_keys(cache.index, k)
        chosen = index.kernel.kernel_for(self.op)(q, weights, index.pool, index.batch)
        return chosen, dataclasses.replace(cache, index=index)


class SparseLatentAttention(LatentProjections):
    """A layer that `chooses` has an indexer. Any other is given what the last such layer chose."""

    def __init__(
        self,
        name: str,
        config: LatentConfig,
        index: IndexerConfig,
        chooses: bool,
        hidden: Axis,
        partition: Partition,
    ) -> None:
        super().__init__(name, config, hidden, partition)
        self.top_k = index.top_k
        assert config.query_rank, "an indexer reads the queries' latent"
        self.indexer = (
            Indexer(f"{name}.indexer", index, config.query_rank, hidden, self.kv_heads) if chooses else None
        )

    @property
    def op(self) -> SparseAttentionOp:
        shape = self.kv_shape
        return SparseAttentionOp(shape.group, shape.head_dim, self.config.rank, self.top_k, shape.dtype)

    @property
    def cache_ops(self) -> tuple[CacheOp[Any], ...]:
        return (self.op,) if self.indexer is None else (self.indexer.op, self.op)

    @property
    def input_dtype(self) -> np.dtype:
        readers = (
            [self.down] if self.indexer is None else [self.down, self.indexer.keys, self.indexer.weights]
        )
        return max((linear.input_dtype for linear in readers), key=lambda dtype: dtype.itemsize)

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        rotate: Rotation,
        cache: Any,
        chosen: Int[Array, "tokens top_k"] | None = None,
    ) -> tuple[Deferred, Any, Int[Array, "tokens top_k"]]:
        """The output, the cache and the choice. With an indexer, a paged cache is a `PairedCache`."""
        config, (q, k, low) = self.config, self.project(x, rotate)
        if self.indexer is not None:
            chosen, cache = self.indexer(x, low, rotate, cache)
        assert chosen is not None, "a layer with no indexer follows one that has"
        if isinstance(cache, Uncached):
            mixed = attend_uncached(q, chosen, k[:, 0], rotate.positions, config.rank, config.scale)
            return self.output(mixed), cache, chosen
        paired = isinstance(cache, PairedCache)
        own = _with_keys(cache.own if paired else cache, k[:, 0])
        mixed = own.kernel.kernel_for(self.op)(q, chosen, own.pool, own.batch, config.scale)
        return self.output(mixed), dataclasses.replace(cache, own=own) if paired else own, chosen


def _with_keys(cache: Cache, keys: Float[Array, "tokens dim"]) -> Cache:
    return dataclasses.replace(cache, pool=store(cache.kernel, keys, cache.pool, cache.batch))
