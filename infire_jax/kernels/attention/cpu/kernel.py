"""The call into the C++ library."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float, Int, Shaped

from infire_jax.kernels.attention.paged import Batch, PagedAttention
from infire_jax.kernels.cpu_library import load_kernels
from unweight.cpu.library import PATHS


def unsupported() -> str | None:
    """Load the library, or say why that is not possible."""
    return load_kernels("infire_jax.kernels.attention.cpu", ("infire_attend", "infire_allocate"))


@dataclasses.dataclass(frozen=True)
class CpuAttention(PagedAttention):
    """Paged attention in C++. On one path, a token has the same bits in any batch, prefill or decode."""

    page_size: int = dataclasses.field(default=16, init=False)  # as in attention.h
    path: str = "portable"
    threads: int = 1

    def __post_init__(self) -> None:
        if obstacle := unsupported():
            raise RuntimeError(obstacle)

    @property
    def name(self) -> str:
        return f"cpu-{self.path}"

    def pool(self, pages: int, kv_heads: int, head_dim: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        return super().pool(pages, kv_heads, -(-head_dim // 16) * 16, dtype)

    def allocate(self, pool: jax.ShapeDtypeStruct) -> Shaped[Array, "pages kv_heads ..."]:
        return jax.ffi.ffi_call("infire_allocate", pool)()

    def read_pages(self, pool: Array, pages: Int[Array, " n"]) -> Shaped[Array, "n kv_heads 2 page dim"]:
        if self.rank:
            return super().read_pages(pool, pages)
        block = pool[pages]
        keys = block[:, :, 0].reshape(*block.shape[:2], -1, self.page_size)
        return jnp.stack([rearrange(keys, "n h d t -> n h t d"), block[:, :, 1]], axis=2)

    def write_pages(
        self, pool: Array, pages: Int[Array, " n"], block: Shaped[Array, "n kv_heads 2 page dim"]
    ) -> Array:
        if self.rank:
            return super().write_pages(pool, pages, block)
        keys, values = rearrange(block[:, :, 0], "n h t d -> n h d t"), block[:, :, 1]
        return pool.at[pages].set(jnp.stack([keys.reshape(values.shape), values], axis=2))

    def __call__(
        self,
        q: Float[Array, "tokens heads dim"],
        k: Float[Array, "tokens kv_heads dim"],
        v: Float[Array, "tokens kv_heads dim"],
        pool: Shaped[Array, "pages kv_heads ..."],
        batch: Batch,
        firsts: Int[Array, " tokens"],
        scale: float,
        sinks: Float[Array, " heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads dim"], Shaped[Array, "pages kv_heads ..."]]:
        mixed = jax.ShapeDtypeStruct((*q.shape[:2], self.rank or q.shape[2]), jnp.float32)
        results = (mixed, jax.ShapeDtypeStruct(pool.shape, pool.dtype))
        logits = jnp.zeros(0, jnp.float32) if sinks is None else sinks.astype(jnp.float32)
        out, pool = jax.ffi.ffi_call("infire_attend", results, input_output_aliases={3: 1})(
            *(q, k, v, pool, batch.positions, firsts, batch.slots, batch.starts, batch.page_tables, logits),
            path=np.int64(PATHS.index(self.path)),
            threads=np.int64(self.threads),
            scale=np.float32(scale),
        )
        return out, pool

    def attend_stored(
        self,
        q: Array,
        pool: Array,
        dtype: np.dtype,
        batch: Batch,
        firsts: Array,
        scale: float,
        sinks: Array | None = None,
    ) -> tuple[Array, Array]:
        nothing = jnp.zeros((0, pool.shape[1], q.shape[2]), dtype)
        return self(q, nothing, nothing, pool, batch, firsts, scale, sinks)
