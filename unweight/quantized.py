"""INT4 matrices, and the contract of the layouts that they can take."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, BFloat16, Int, Shaped

from unweight.packed import Arrays, Layout, Packed, Shape

GROUP = 32  # columns that share a scale
WORD = 8  # codes in an int32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A symmetric INT4 matrix [out, in], as compressed-tensors stores it, in NumPy or JAX arrays.

    `codes` is int32 [out, in / 8], lowest nibble first, and `scales` is bfloat16 [out, in / 32]. A weight is
    `(nibble - 8) * scale`, rounded to bfloat16.
    """

    codes: Any
    scales: Any

    @property
    def shape(self) -> Shape:
        return self.codes.shape[0], self.codes.shape[1] * WORD


def dequantize(w: Quantized) -> BFloat16[Array, "out in"]:
    levels = (w.codes[..., None] >> 4 * jnp.arange(WORD) & 15) - 8
    levels = rearrange(levels, "row (group word) code -> row group (word code)", word=GROUP // WORD)
    exact = levels.astype(jnp.float32) * w.scales[..., None].astype(jnp.float32)
    # A conversion alone would not do: XLA may skip it if the result is widened again.
    return jax.lax.reduce_precision(exact, 8, 7).astype(jnp.bfloat16).reshape(w.shape)


def scales_shape(shape: Shape) -> Shape:
    return shape[0], shape[1] // GROUP


@dataclasses.dataclass(frozen=True)
class QuantizedLayout(Layout):
    """Codes in 4 bits, and scales that are dense if `capacity` is None, or else coded with so many escapes.

    Every `shape` is that of the weights, [out, in].
    """

    capacity: int | None

    @property
    def compressed(self) -> bool:
        return self.capacity is not None

    @property
    def quantized(self) -> bool:
        return True

    def with_room(self, shape: Shape, escapes: int) -> Layout:
        return type(self)(max(self.capacities(shape)[0], escapes)) if self.compressed else self

    def unpack(self, packed: Packed) -> Quantized:
        return self.unpack_rows(packed, 0, packed.shape[0])

    @classmethod
    @abc.abstractmethod
    def capacities(cls, shape: Shape) -> tuple[int, ...]:
        """The few capacities to choose from, ascending; none where the scales cannot be coded."""

    @classmethod
    @abc.abstractmethod
    def count_escapes(cls, scales: BFloat16[Array, "out groups"]) -> Int[Array, ""]:
        """The capacity that these scales need."""

    @abc.abstractmethod
    def encode(self, w: Quantized) -> Arrays:
        """Arrange `w`, whose escapes must fit this layout's capacity."""

    @abc.abstractmethod
    def unpack_rows(self, packed: Packed, start: Int[Array, ""] | int, rows: int) -> Quantized:
        """The codes and scales of a block of rows, bit for bit. The block is as in `decode_rows`."""

    def decode_rows(self, packed: Packed, start: Int[Array, ""] | int, rows: int) -> Shaped[Array, "rows in"]:
        return dequantize(self.unpack_rows(packed, start, rows))

    def lookup(self, packed: Packed, ids: Int[Array, " ids"]) -> Shaped[Array, "ids in"]:
        raise TypeError("the rows of an INT4 matrix cannot be looked up")
