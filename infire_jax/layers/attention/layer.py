"""Self-attention with grouped query heads."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float, Int

from infire_jax.contracts.cache_spec import CacheSpec
from infire_jax.kernels.attention.paged import HeadTransform, KVShape
from infire_jax.kernels.repeatable import settled
from infire_jax.layers.attention.cache import Cache
from infire_jax.layers.linear import Deferred, Linear
from infire_jax.layers.norm import RMSNorm, normalise
from infire_jax.layers.rope import Rotation
from infire_sharding import Axis, Partition


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    out_bias: bool = False
    scale: float | None = None  # of the scores; by default that of the head's size
    window: int | None = None  # a token sees this many positions, its own among them
    chunk: int | None = None  # a token sees only its own block of this many positions
    rotated: bool = True
    qk_norm_epsilon: float | None = None  # set where each head's queries and keys are normalised
    qk_norm_learned: bool = True  # with weights and before RoPE, or else without and after it
    temperature: "Temperature | None" = None


@dataclasses.dataclass(frozen=True)
class Temperature:
    """Sharpens attention a little after every `period` positions."""

    gain: float
    period: int

    def at(self, positions: Int[Array, " tokens"]) -> Float[Array, "tokens 1 1"]:
        periods = ((positions + 1) // self.period).astype(jnp.float32)
        return 1 + settled(self.gain * jnp.log1p(periods))[:, None, None]


class Attention(nnx.Module):
    def __init__(self, name: str, config: AttentionConfig, hidden: Axis, partition: Partition) -> None:
        self.config, self.cache_spec = config, CacheSpec(config.window, config.chunk)
        self.heads, self.kv_heads = partition.grouped(
            "heads", config.kv_heads, config.heads // config.kv_heads, config.head_dim
        )
        projections = {
            f"{name}.q_proj": self.heads,
            f"{name}.k_proj": self.kv_heads,
            f"{name}.v_proj": self.kv_heads,
        }
        self.qkv = Linear(projections, hidden, config.qkv_bias)
        self.out = Linear({f"{name}.o_proj": hidden}, self.heads, config.out_bias)
        self.q_norm, self.k_norm = (
            RMSNorm(f"{name}.{part}", config.head_dim, config.qk_norm_epsilon)
            if config.qk_norm_epsilon and config.qk_norm_learned
            else None
            for part in ("q_norm", "k_norm")
        )

    @property
    def kv_shape(self) -> KVShape:
        heads = self.heads.local_groups, self.heads.local_members, self.config.head_dim
        return KVShape(*heads, self.qkv.dtype, normalised=self.q_norm is not None)

    @property
    def input_dtype(self) -> np.dtype:
        return self.qkv.input_dtype

    def __call__(
        self, x: Float[Array, "tokens hidden"], rotate: Rotation, cache: Cache
    ) -> tuple[Deferred, Cache]:
        config = self.config
        behind = rotate.positions % config.chunk if config.chunk else config.window and config.window - 1
        scale = config.scale or config.head_dim**-0.5
        if cache.fuses(self.kv_shape) and (transform := self._transform(rotate)):
            mixed, cache = cache.attend_fused(
                self.qkv.terms(x), transform, scale, behind, self.out.input_dtype
            )
        else:
            mixed, cache = cache.attend(*self._heads(x, rotate), scale, behind)
        return self.out.deferred(rearrange(mixed, "t h d -> t (h d)")), cache

    def _heads(self, x: Float[Array, "tokens hidden"], rotate: Rotation) -> tuple[Array, Array, Array]:
        """The queries, keys and values."""
        config, dtype = self.config, self.qkv.dtype
        q, k, v = (rearrange(part, "t (h d) -> t h d", d=config.head_dim) for part in self.qkv(x))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if config.rotated:
            q, k = rotate(q), rotate(k)
        if config.qk_norm_epsilon and not config.qk_norm_learned:
            q, k = normalise(q, config.qk_norm_epsilon), normalise(k, config.qk_norm_epsilon)
        if config.temperature:
            q = q * config.temperature.at(rotate.positions)
        return q, k.astype(dtype), v.astype(dtype)

    def _transform(self, rotate: Rotation) -> HeadTransform | None:
        """What `_heads` does to queries and keys, if that is no more than a fused kernel can do."""
        config, norms = self.config, [norm for norm in (self.q_norm, self.k_norm) if norm is not None]
        if not config.rotated or rotate.interleaved or config.temperature:
            return None
        if config.qk_norm_epsilon and not config.qk_norm_learned:
            return None
        weights = tuple(norm.weight.get_value() for norm in norms)
        return HeadTransform(rotate.cos, rotate.sin, weights, config.qk_norm_epsilon or 0.0)
