"""The matrix as it is: row-major and unpadded."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Array, Int, Shaped

from unweight.packed import Arrays, Layout, Packed, Shape


@dataclasses.dataclass(frozen=True)
class Plain(Layout):
    def abstract(self, shape: Shape, dtype: np.dtype) -> Arrays:
        return {"weights": jax.ShapeDtypeStruct(shape, dtype)}

    def encode(self, w: Shaped[Array, "out in"]) -> Arrays:
        return {"weights": w}

    def decode_rows(self, packed: Packed, start: Int[Array, ""] | int, rows: int) -> Shaped[Array, "rows in"]:
        return as_floats(
            jax.lax.dynamic_slice_in_dim(as_bits(packed.arrays["weights"]), start, rows), packed.dtype
        )

    def lookup(self, packed: Packed, ids: Int[Array, " ids"]) -> Shaped[Array, "ids in"]:
        return as_floats(as_bits(packed.arrays["weights"])[ids], packed.dtype)


def as_bits(w: Array) -> Array:
    """Weights as integers: XLA's CPU back end moves bfloat16 through float32, which rewrites NaNs."""
    return jax.lax.bitcast_convert_type(w, np.dtype(f"uint{8 * w.dtype.itemsize}"))


def as_floats(bits: Array, dtype: np.dtype) -> Array:
    return jax.lax.bitcast_convert_type(bits, dtype)
