"""Multi-head latent attention, in the form that never builds a head's keys or values.

A head's key and value are linear in the latent. So the key's matrix is applied to the query instead, the
value's to the result, and all heads attend to the latent itself.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float

from infire_jax.contracts.cache_spec import FULL
from infire_jax.kernels.attention.paged import KVShape
from infire_jax.layers.attention.cache import Cache
from infire_jax.layers.linear import Deferred, Linear, Stacked
from infire_jax.layers.norm import RMSNorm
from infire_jax.layers.rope import Rotation
from infire_jax.layers.stored import StoredStack, Together
from infire_sharding import Axis, Partition

EPSILON = 1e-6  # of the two latent norms, whatever the model's other norms use


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentConfig:
    heads: int
    query_rank: int | None  # None where queries come straight from the input
    rank: int
    plain_dim: int  # the part of a head's query and key that RoPE leaves alone
    rope_dim: int
    value_dim: int
    scale: float


class LatentProjections(nnx.Module):
    """All of a latent attention layer but the attention itself, which is dense or sparse."""

    cache_spec = FULL

    def __init__(self, name: str, config: LatentConfig, hidden: Axis, partition: Partition) -> None:
        self.config = config
        self.heads, self.kv_heads = partition.grouped("heads", 1, config.heads, 1)
        plain, rank, value = Axis(config.plain_dim), Axis(config.rank), Axis(config.value_dim)
        queries = dataclasses.replace(self.heads, unit=config.plain_dim + config.rope_dim)
        latent = {f"{name}.kv_a_proj_with_mqa": Axis(config.rank + config.rope_dim)}
        low = Axis(config.query_rank) if config.query_rank else None
        self.down = Linear(
            ({f"{name}.q_a_proj": low} if low else {f"{name}.q_proj": queries}) | latent, hidden
        )
        self.q_norm = RMSNorm(f"{name}.q_a_layernorm", low.size, EPSILON) if low else None
        self.q_up = Linear({f"{name}.q_b_proj": queries}, low) if low else None
        self.norm = RMSNorm(f"{name}.kv_a_layernorm", config.rank, EPSILON)
        up = Together(f"{name}.kv_b_proj.weight", (config.heads * (plain.size + value.size), rank.size))
        keys = StoredStack(dataclasses.replace(up, transposed=True), self.heads, (rank,), plain)
        values = StoredStack(dataclasses.replace(up, skip=plain.size), self.heads, (value,), rank)
        self.keys, self.values = Stacked(keys, self.heads.local), Stacked(values, self.heads.local)
        self.out = Linear({f"{name}.o_proj": hidden}, dataclasses.replace(self.heads, unit=value.size))

    @property
    def kv_shape(self) -> KVShape:
        rank = self.config.rank
        return KVShape(1, self.heads.local, rank + self.config.rope_dim, self.down.dtype, rank)

    @property
    def input_dtype(self) -> np.dtype:
        return self.down.input_dtype

    def project(self, x: Float[Array, "tokens hidden"], rotate: Rotation) -> tuple[Array, Array, Array]:
        """Each head's query of the latent, the one key, and the queries' own latent if they have one."""
        config = self.config
        q, k = self.down(x)
        low = q if self.q_norm is None else self.q_norm(q)
        if self.q_up is not None:
            (q,) = self.q_up(low)
        plain, turning = jnp.split(
            rearrange(q, "t (h d) -> t h d", h=self.heads.local), [config.plain_dim], -1
        )
        q = jnp.concatenate([by_head(self.keys, plain), rotate(turning)], axis=-1)
        latent, turning = jnp.split(k[:, None], [config.rank], axis=-1)
        k = jnp.concatenate([self.norm(latent), rotate(turning)], axis=-1).astype(self.down.dtype)
        return q, k, low

    def output(self, mixed: Float[Array, "tokens heads rank"]) -> Deferred:
        return self.out.deferred(rearrange(by_head(self.values, mixed), "t h d -> t (h d)"))


class LatentAttention(LatentProjections):
    def __call__(
        self, x: Float[Array, "tokens hidden"], rotate: Rotation, cache: Cache
    ) -> tuple[Deferred, Cache]:
        q, k, _ = self.project(x, rotate)
        mixed, cache = cache.attend(q, k, k[..., : self.config.rank], self.config.scale)
        return self.output(mixed), cache


def by_head(matrices: Stacked, x: Float[Array, "tokens heads in"]) -> Float[Array, "tokens heads out"]:
    tokens, heads, _ = x.shape
    y = matrices(rearrange(x, "t h d -> (h t) d"), jnp.full(heads, tokens, jnp.int32))
    return rearrange(y, "(h t) d -> t h d", h=heads)
