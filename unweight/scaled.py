"""Small floats with a scale for each block, FP8 and MXFP4, and the contract of their layouts."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from unweight.packed import Arrays, Layout, Packed, Shape

MX_GROUP = 32  # columns that share a scale in MXFP4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scaled:
    """A matrix [out, in] of FP8 or MXFP4, in NumPy or JAX arrays. Both have a row for each row of weights.

    FP8      `codes` is uint8 [out, in], the bits of E4M3, and `scales` is float32 [out, ceil(in / tile[1])].
    MXFP4    `codes` is uint8 [out, in / 2], low nibble first, and `scales` is uint8 [out, in / 32], where
             s stands for 2 ** (s - 127).
    """

    codes: Any
    scales: Any


@dataclasses.dataclass(frozen=True)
class ScaledLayout(Layout):
    """Codes and scales at their own width. Every `shape` is that of the weights, [out, in]."""

    @property
    def quantized(self) -> bool:
        return True

    @abc.abstractmethod
    def encode(self, w: Scaled) -> Arrays: ...

    @abc.abstractmethod
    def unpack_rows(self, packed: Packed, start: Int[Array, ""] | int, rows: int) -> Scaled:
        """The codes and scales of a block of rows, bit for bit. The block is as in `decode_rows`."""

    @abc.abstractmethod
    def gather_rows(self, packed: Packed, ids: Int[Array, " ids"]) -> Scaled:
        """The codes and scales of the given rows, which all exist."""

    @abc.abstractmethod
    def dequantize(self, w: Scaled, dtype: np.dtype) -> Float[Array, "out in"]:
        """Each code times its scale, rounded to `dtype`, as transformers dequantises it."""

    def decode_rows(self, packed: Packed, start: Int[Array, ""] | int, rows: int) -> Shaped[Array, "rows in"]:
        return self.dequantize(self.unpack_rows(packed, start, rows), packed.dtype)

    def lookup(self, packed: Packed, ids: Int[Array, " ids"]) -> Shaped[Array, "ids in"]:
        return self.dequantize(self.gather_rows(packed, ids), packed.dtype)


@dataclasses.dataclass(frozen=True)
class Fp8Layout(ScaledLayout):
    """E4M3 codes, with one scale for each aligned `tile` of rows and columns. The last ones may be ragged.

    A kernel may round each product as `dequantize` does, or keep it exact by scaling a tile's sum.
    """

    tile: Shape

    def dequantize(self, w: Scaled, dtype: np.dtype) -> Float[Array, "out in"]:
        values = jax.lax.bitcast_convert_type(w.codes, jnp.float8_e4m3fn).astype(jnp.float32)
        exact = values * jnp.repeat(w.scales, self.tile[1], axis=1)[:, : values.shape[1]]
        # A conversion alone would not do: XLA may skip it if the result is widened again.
        return (jax.lax.reduce_precision(exact, 8, 7) if dtype == jnp.bfloat16 else exact).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Mxfp4Layout(ScaledLayout):
    """E2M1 codes, with a power of two for each 32 columns of a row. Every weight is exact in bfloat16."""

    def dequantize(self, w: Scaled, dtype: np.dtype) -> Float[Array, "out in"]:
        # In integers, since XLA would flush the subnormal weights of the smallest scales to zero.
        codes = jnp.stack([w.codes & 15, w.codes >> 4], axis=-1).reshape(len(w.codes), -1).astype(jnp.int32)
        scales, level = jnp.repeat(w.scales.astype(jnp.int32), MX_GROUP, axis=1), codes & 7
        normal = (scales - 1 << 7) + (jnp.where(level == 1, 0, level) << 6)
        subnormal = level << jnp.minimum(scales, 1) + 5
        magnitude = jnp.where(level == 0, 0, jnp.where(normal < 128, subnormal, jnp.minimum(normal, 0x7F80)))
        bits = magnitude | (codes & 8) << 12
        if dtype == jnp.bfloat16:
            return jax.lax.bitcast_convert_type(bits.astype(jnp.uint16), dtype)
        return jax.lax.bitcast_convert_type(bits << 16, jnp.float32).astype(dtype)
