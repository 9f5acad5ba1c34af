"""The calls into the C++ library. On one path, a token has the same bits in any batch, prefill or decode."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from infire_jax.kernels.attention.paged import Batch
from infire_jax.kernels.cpu_library import load_kernels
from infire_jax.kernels.sparse.reference import Selector, SparseAttention
from unweight.cpu.backend import DTYPES
from unweight.cpu.library import PATHS


def unsupported() -> str | None:
    """Load the library, or say why that is not possible."""
    return load_kernels("infire_jax.kernels.sparse.cpu", ("infire_select", "infire_attend_chosen"))


@dataclasses.dataclass(frozen=True)
class CpuSelector(Selector):
    """The choice of tokens in C++. It lists them in order of position."""

    path: str = "portable"
    threads: int = 1

    def __call__(self, q: Array, weights: Array, pool: Array, batch: Batch) -> Array:
        select = jax.ffi.ffi_call("infire_select", jax.ShapeDtypeStruct((len(q), self.top_k), jnp.int32))
        return select(q, weights, pool, batch.positions, batch.starts, batch.page_tables, **_options(self))


@dataclasses.dataclass(frozen=True)
class CpuSparseAttention(SparseAttention):
    """Attention to chosen tokens in C++."""

    path: str = "portable"
    threads: int = 1

    def __call__(self, q: Array, chosen: Array, pool: Array, batch: Batch, scale: float) -> Array:
        mixed = jax.ShapeDtypeStruct((*q.shape[:2], self.rank), jnp.float32)
        return jax.ffi.ffi_call("infire_attend_chosen", mixed)(
            *(q, chosen, pool, batch.positions, batch.starts, batch.page_tables),
            **_options(self),
            scale=np.float32(scale),
        )


def _options(kernel: CpuSelector | CpuSparseAttention) -> dict[str, np.int64]:
    if obstacle := unsupported():
        raise RuntimeError(obstacle)
    return {
        "dtype": np.int64(DTYPES.index(kernel.dtype.name)),
        "path": np.int64(PATHS.index(kernel.path)),
        "threads": np.int64(kernel.threads),
    }
