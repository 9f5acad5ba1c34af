"""The contract of a weight format."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from unweight.backend import Backend
from unweight.packed import Layout, Shape, count_bytes

DTYPES = tuple(np.dtype(dtype) for dtype in (jnp.bfloat16, jnp.float16, jnp.float32))
SPREAD = 0.02  # of trained weights. A normal distribution also escapes about as often as they do.


@dataclasses.dataclass(frozen=True)
class Part:
    """One of the tensors in which a checkpoint stores a matrix."""

    suffix: str = ""  # follows the name that the matrix has in an unquantised checkpoint
    dtype: np.dtype | None = None  # None allows bfloat16, float16 and float32
    block: Shape = (1, 1)  # the rows and columns of weights that one element stands for
    stride: int | None = None  # a shard keeps an element for every so many columns; by default a block's
    fold: int | None = None  # the tensor cuts each row into runs of so many elements, along one more axis

    @property
    def dtypes(self) -> tuple[np.dtype, ...]:
        """The dtypes that the tensor may have."""
        return DTYPES if self.dtype is None else (self.dtype,)

    def shape_for(self, rows: int, columns: int) -> tuple[int, ...]:
        height, width = -(-rows // self.block[0]), -(-columns // self.block[1])
        return (height, width // self.fold, self.fold) if self.fold else (height, width)

    def values(self, stored: np.ndarray) -> np.ndarray:
        """Some rows of the tensor, as the format takes them."""
        return stored.reshape(len(stored), -1) if self.fold else stored

    def sampled(self, columns: Int[np.ndarray, " columns"]) -> Int[np.ndarray, " elements"]:
        """Those of a shard's columns for which it keeps an element. It keeps one for every row."""
        return columns[:: self.stride or self.block[1]]


@dataclasses.dataclass(frozen=True)
class WeightFormat(abc.ABC):
    """How a matrix is read from a checkpoint, cut into shards and held on a device.

    A matrix of a format is a pytree of its parts, each with a row for each row of weights. The layout that
    the format chooses for it gives its size, and encodes and decodes it in plain JAX.
    """

    name: ClassVar[str]
    group: ClassVar[int] = 1  # adjacent columns of a feed-forward layer that stay on one device
    transposable: ClassVar[bool] = True  # a stack that is saved transposed stays so when it is quantised

    @property
    @abc.abstractmethod
    def parts(self) -> tuple[Part, ...]:
        """The tensors of a matrix, with its scales last."""

    @property
    def dtype(self) -> np.dtype | None:
        """The dtype of the decoded weights. None is the checkpoint's own."""
        return None

    @property
    def row_group(self) -> int:
        """The aligned rows of a shard that share their scales."""
        return 1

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
