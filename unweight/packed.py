"""The resident matrix and stack, and the contract of the layouts that they can take."""

from __future__ import annotations

import abc
import dataclasses
import math
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

if TYPE_CHECKING:
    from unweight.backend import Backend

Shape: TypeAlias = tuple[int, int]
Arrays: TypeAlias = dict[str, Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A matrix [out, in] as it lies in device memory.

    Only `shape`, `dtype`, `nbytes`, `compressed` and `with_backend` are public; what `arrays` holds may
    change in any release. The back end is static data of the pytree, so `jax.jit` tells two back ends
    apart with no global setting.
    """

    arrays: Arrays
    shape: Shape = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    layout: Layout = dataclasses.field(metadata={"static": True})
    backend: Backend = dataclasses.field(metadata={"static": True})

    @property
    def nbytes(self) -> int:
        return count_bytes(self.arrays)

    @property
    def compressed(self) -> bool:
        return self.layout.compressed

    def with_backend(self, backend: Backend) -> Packed:
        """The same buffers, multiplied by another back end that reads this layout."""
        check_reads(backend, self.layout)
        return dataclasses.replace(self, backend=backend)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """`count` matrices [out, in] in one layout. Each array is the layout's, with a leading axis of `count`.

    As in `Packed`, what `arrays` holds is private. The `dtype` of an INT4 stack is that of its scales.
    """

    arrays: Arrays
    count: int = dataclasses.field(metadata={"static": True})
    shape: Shape = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    layout: Layout = dataclasses.field(metadata={"static": True})
    backend: Backend = dataclasses.field(metadata={"static": True})

    @property
    def nbytes(self) -> int:
        return count_bytes(self.arrays)

    @property
    def compressed(self) -> bool:
        """Whether the members are compressed, or in an INT4 stack their scales."""
        return self.layout.compressed

    @property
    def quantized(self) -> bool:
        return self.layout.quantized

    def with_backend(self, backend: Backend) -> Stack:
        """The same buffers, multiplied by another back end that reads this layout."""
        check_reads(backend, self.layout)
        return dataclasses.replace(self, backend=backend)

    def member(self, index: Int[Array, ""] | int) -> Packed:
        """A copy of one member's arrays."""

        def take(array: Array) -> Array:
            if jnp.issubdtype(array.dtype, jnp.integer):
                return jax.lax.dynamic_index_in_dim(array, index, 0, keepdims=False)
            # Floats move as integers, which keeps the bits of NaNs. Without the barrier, XLA would convert
            # the whole stack ahead of a loop over members.
            array, at = jax.lax.optimization_barrier((array, index))
            bits = jax.lax.bitcast_convert_type(array, np.dtype(f"uint{8 * array.dtype.itemsize}"))
            return jax.lax.bitcast_convert_type(jax.lax.dynamic_index_in_dim(bits, at, 0, False), array.dtype)

        return Packed(jax.tree.map(take, self.arrays), self.shape, self.dtype, self.layout, self.backend)


def check_reads(backend: Backend, layout: Layout) -> None:
    if not backend.reads(layout):
        raise ValueError(f"the {backend.name} back end cannot read the layout {layout}")


def count_bytes(arrays: Arrays) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays.values())


@dataclasses.dataclass(frozen=True)
class Layout(abc.ABC):
    """How a matrix's bits are arranged, defined in plain JAX. Every kernel is tested against this.

    A layout, a shape and a dtype fix the shapes of all arrays. Each array has at least one axis, so the
    arrays of equal shards can be joined along axis 0 and cut again by `shard_map`.
    """

    @property
    def compressed(self) -> bool:
        return False

    @property
    def quantized(self) -> bool:
        return False

    def with_room(self, shape: Shape, escapes: int) -> Layout:
        """This kind of layout for a matrix with so many escapes, even where that does not pay."""
        return self

    def unpack(self, packed: Packed) -> Any:
        """The matrix that was encoded, bit for bit."""
        return jnp.zeros(packed.shape, packed.dtype) if 0 in packed.shape else packed.backend.decode(packed)

    @abc.abstractmethod
    def abstract(self, shape: Shape, dtype: np.dtype) -> Arrays:
        """The arrays' shapes and dtypes, as `jax.ShapeDtypeStruct`s."""

    @abc.abstractmethod
    def encode(self, w: Any) -> Arrays:
        """Arrange a matrix of the layout's format, whose escapes must fit this layout's capacity."""

    @abc.abstractmethod
    def decode_rows(self, packed: Packed, start: Int[Array, ""] | int, rows: int) -> Shaped[Array, "rows in"]:
        """Rebuild a block of rows, in scratch that follows `rows` and not the matrix.

        `start` is a multiple of 64 and may be traced. The block lies within the matrix.
        """

    @abc.abstractmethod
    def lookup(self, packed: Packed, ids: Int[Array, " ids"]) -> Shaped[Array, "ids in"]:
        """Rebuild the given rows, which all exist, in scratch that follows their number."""


@dataclasses.dataclass(frozen=True)
class CodedLayout(Layout):
    """A BF16 layout of about 12 bits a weight, with room for `capacity` escapes."""

    capacity: int

    @property
    def compressed(self) -> bool:
        return True

    def with_room(self, shape: Shape, escapes: int) -> Layout:
        return type(self)(max(self.capacities(shape)[0], escapes))

    @classmethod
    @abc.abstractmethod
    def capacities(cls, shape: Shape) -> tuple[int, ...]:
        """The few capacities to choose from, ascending; none where the shape cannot be coded."""

    @classmethod
    @abc.abstractmethod
    def count_escapes(cls, w: Shaped[Array, "out in"]) -> Int[Array, ""]:
        """The capacity that `w` needs."""
