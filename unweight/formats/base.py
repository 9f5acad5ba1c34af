"""The contract of a weight format."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Array, Int

from unweight.backend import Backend
from unweight.packed import Layout, Shape, count_bytes

SPREAD = 0.02  # of trained weights. A normal distribution also escapes about as often as they do.


@dataclasses.dataclass(frozen=True)
class Part:
    """One of the tensors in which a checkpoint stores a matrix."""

    suffix: str = ""  # follows the name that the matrix has in an unquantised checkpoint
    dtype: np.dtype | None = None  # None allows bfloat16, float16 and float32
    block: Shape = (1, 1)  # the rows and columns of weights that one element stands for

    def shape_for(self, rows: int, columns: int) -> Shape:
        return -(-rows // self.block[0]), -(-columns // self.block[1])

    def rows_for(self, rows: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
        """The tensor's row for each of a shard's rows. They repeat, so a shard may begin inside a block."""
        return rows // self.block[0]

    def columns_for(self, columns: Int[np.ndarray, " columns"]) -> Int[np.ndarray, " blocks"]:
        """The tensor's columns for those of a shard, which holds whole blocks of them."""
        return columns[:: self.block[1]] // self.block[1]


@dataclasses.dataclass(frozen=True)
class WeightFormat(abc.ABC):
    """How a matrix is read from a checkpoint, cut into shards and held on a device.

    A matrix of a format is a pytree of its parts, each with a row for each row of weights. The layout that
    the format chooses for it gives its size, and encodes and decodes it in plain JAX.
    """

    name: ClassVar[str]
    parts: ClassVar[tuple[Part, ...]]
    dtype: ClassVar[np.dtype | None] = None  # of the decoded weights; None is the checkpoint's own
    group: ClassVar[int] = 1  # adjacent columns that stay on one device

    def assemble(self, *parts: Any) -> Any:
        """The matrix that these parts make, which come in the order of `parts`."""
        return parts

    def held_as(self, floats: "WeightFormat") -> "WeightFormat":
        """The format that this one takes on a device where plain floats take `floats`."""
        return self

    @abc.abstractmethod
    def layouts(self, shape: Shape, dtype: np.dtype, backend: Backend, escapes: int) -> list[Layout]:
        """The layouts that can hold such a matrix with so many escapes, the preferred one first."""

    def layout(self, shape: Shape, dtype: np.dtype, backend: Backend, escapes: int) -> Layout:
        """The first of the smallest layouts."""
        layouts = self.layouts(shape, dtype, backend, escapes)
        return min(layouts, key=lambda layout: count_bytes(layout.abstract(shape, dtype)))

    def count_escapes(
        self, matrix: Any, backend: Backend, device: jax.Device | None = None
    ) -> Int[Array, ""] | int:
        """The values of a matrix that a compressed layout must list apart, counted on `device`."""
        return 0

    @abc.abstractmethod
    def sample(
        self, random: np.random.Generator, shape: Shape, dtype: np.dtype, outliers: bool
    ) -> tuple[Any, np.ndarray]:
        """A random matrix to check and time kernels on, and its weights by the plain formula.

        `outliers` adds values far above and below the rest, which every compressed layout has to escape.
        """
