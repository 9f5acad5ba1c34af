"""Self-attention with grouped query heads."""

import dataclasses

import numpy as np
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float

from infire_jax.layers.attention.cache import Cache
from infire_jax.layers.linear import Linear
from infire_jax.layers.norm import RMSNorm
from infire_jax.layers.rope import Rotation
from sharding import Axis, Partition


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm_epsilon: float | None = None  # set where each head's queries and keys are normalised
    window: int | None = None


@dataclasses.dataclass(frozen=True)
class KVShape:
    """What one device caches for a token in one layer, and how many query heads read each KV head."""

    kv_heads: int
    group: int
    head_dim: int
    dtype: np.dtype


class Attention(nnx.Module):
    def __init__(self, name: str, config: AttentionConfig, hidden: Axis, partition: Partition) -> None:
        self.config = config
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
            if config.qk_norm_epsilon
            else None
            for part in ("q_norm", "k_norm")
        )

    @property
    def kv_shape(self) -> KVShape:
        return KVShape(
            self.heads.local_groups, self.heads.local_members, self.config.head_dim, self.qkv.dtype
        )

    def __call__(
        self, x: Float[Array, "tokens hidden"], rotate: Rotation, cache: Cache
    ) -> tuple[Float[Array, "tokens hidden"], Cache]:
        q, k, v = (rearrange(part, "t (h d) -> t h d", d=self.config.head_dim) for part in self.qkv(x))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        k, v = rotate(k).astype(self.qkv.dtype), v.astype(self.qkv.dtype)
        mixed, cache = cache.attend(rotate(q), k, v, self.config.head_dim**-0.5, self.config.window)
        (out,) = self.out(rearrange(mixed, "t h d -> t (h d)"))
        return out, cache
