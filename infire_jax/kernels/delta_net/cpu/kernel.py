"""The call into the C++ library."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from infire_jax.kernels.cpu_library import load_kernels
from infire_jax.kernels.delta_net.reference import DeltaNetKernel
from infire_jax.kernels.delta_net.rule import DeltaShape, Weights
from infire_jax.kernels.state_pool import StateBatch
from unweight.cpu.library import PATHS

WIDEST_VECTOR = 16  # numbers


def unsupported(shape: DeltaShape) -> str | None:
    """Load the library, or say why it cannot run such heads."""
    if shape.key_dim % WIDEST_VECTOR or shape.value_dim % WIDEST_VECTOR:
        sizes = f"{shape.key_dim} and {shape.value_dim}"
        return f"the CPU kernel needs keys and values in multiples of {WIDEST_VECTOR}, not {sizes}"
    return load_kernels("infire_jax.kernels.delta_net.cpu", ("infire_delta_net",))


@dataclasses.dataclass(frozen=True)
class CpuDeltaNet(DeltaNetKernel):
    """The whole op in C++. On one path, a token has the same bits in any batch, prefill or decode."""

    path: str = "portable"
    threads: int = 1

    def __post_init__(self) -> None:
        if obstacle := unsupported(self.shape):
            raise RuntimeError(obstacle)

    @property
    def name(self) -> str:
        return f"cpu-{self.path}"

    def __call__(
        self, weights: Weights, projected: Array, pool: Array, states: StateBatch
    ) -> tuple[Array, Array]:
        shape, (conv, *vectors) = self.shape, weights.widened()
        out = jax.ShapeDtypeStruct((len(projected), shape.heads * shape.value_dim), jnp.float32)
        results = (out, jax.ShapeDtypeStruct(pool.shape, pool.dtype))
        gated, pool = jax.ffi.ffi_call("infire_delta_net", results, input_output_aliases={0: 1})(
            *(pool, projected, conv.T, *vectors),
            *(states.starts, states.kept, states.fresh, *states.sources, *states.targets),
            path=np.int64(PATHS.index(self.path)),
            threads=np.int64(self.threads),
            key_dim=np.int64(shape.key_dim),
            epsilon=np.float32(shape.epsilon),
        )
        return gated, pool
