"""The layouts that every kernel reads: what is copied of a strip, and how that becomes tiles in registers."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int, Shaped

from unweight.hopper import tiles
from unweight.hopper.tiles import ROW, Chunk, Cursor, Escapes, Ref
from unweight.layouts import fragments
from unweight.layouts.fragments import CHUNK_SHAPE, LINE_WORDS, PLANES, TILE_LINES, Fragments
from unweight.packed import Layout

Refs: TypeAlias = dict[str, Ref]
Index: TypeAlias = Int[Array, ""]


class Lines(NamedTuple):
    """What one tile has of an array [strips, lines, width]."""

    lines: int
    width: int = LINE_WORDS
    dtype: Any = jnp.uint32


class Reader(abc.ABC):
    """Rebuilds consecutive tiles of one strip, as a 16-bit dtype. `matrix` has refs to a layout's arrays.

    A cursor is the reader's state between two tiles, which the kernel carries through its loop.
    """

    suffix = ""  # of a kernel's name
    streamed: ClassVar[dict[str, Lines]]  # the arrays that pass through shared memory
    step_tiles = 2  # the most that the grouped matmul copies at a time

    def __init__(
        self, layout: Any, matrix: Refs, strip: Index, interpret: bool, dtype: Any = jnp.bfloat16
    ) -> None:
        self._interpret, self._dtype = interpret, dtype

    @classmethod
    def tile_bytes(cls) -> int:
        return sum(lines * width * jnp.dtype(dtype).itemsize for lines, width, dtype in cls.streamed.values())

    @classmethod
    def slots(cls, leading: tuple[int, ...], count: int) -> dict[str, Any]:
        """Shared memory for `count` tiles at each index of the leading axes."""
        return {
            name: plgpu.SMEM((*leading, count * lines, width), dtype)
            for name, (lines, width, dtype) in cls.streamed.items()
        }

    @classmethod
    def windows(cls, matrix: Refs, strip: Index, first: Index, count: int) -> Refs:
        """The streamed lines of `count` tiles."""
        return {
            name: matrix[name].at[strip, pl.ds(first * each.lines, count * each.lines)]
            for name, each in cls.streamed.items()
        }

    @classmethod
    def fetch(cls, matrix: Refs, strip: Index, first: Index, count: int, slot: Refs, arrived: Ref) -> None:
        """Start to copy `count` tiles to a slot. Each streamed array arrives at the barrier once."""
        for name, window in cls.windows(matrix, strip, first, count).items():
            plgpu.copy_gmem_to_smem(window, slot[name], arrived)

    def seek(self, tile: Index) -> Any:
        """The cursor at a tile."""
        return ()

    @abc.abstractmethod
    def load(self, lines: Refs) -> Sequence[Any]:
        """The registers of each tile in these lines."""

    @abc.abstractmethod
    def rebuild(self, loaded: Any, tile: Index, cursor: Any) -> tuple[Shaped[Array, "64 64"], Any]:
        """A tile as wgmma's left operand, and the cursor at the next tile."""


class CodedReader(Reader):
    """Reads `Fragments`."""

    streamed: ClassVar = {"words": Lines(TILE_LINES)}

    def __init__(self, layout: Fragments, matrix: Refs, strip: Index, *rest: Any) -> None:
        super().__init__(layout, matrix, strip, *rest)
        self._offsets = tiles.across(fragments.spread(tiles.load(matrix["bases"].at[strip], ROW)))
        row, word = (
            plgpu.broadcasted_iota(jnp.int32, CHUNK_SHAPE, axis, layout=plgpu.Layout.WGMMA) for axis in (0, 1)
        )
        self._escapes = Escapes(matrix, strip, row * CHUNK_SHAPE[1] + word)

    def seek(self, tile: Index) -> Cursor:
        return self._escapes.seek(tile)

    def load(self, lines: Refs) -> list[list[Chunk]]:
        return _by_tile(tiles.load_chunks(lines["words"], self._interpret), PLANES)

    def rebuild(self, loaded: list[Chunk], tile: Index, cursor: Cursor) -> tuple[Array, Cursor]:
        chunks, cursor = self._escapes.patch(fragments.unpack(loaded, self._offsets), tile, cursor)
        return tiles.join(chunks, self._dtype, self._interpret), cursor


READERS: dict[type[Layout], type[Reader]] = {Fragments: CodedReader}


def at(refs: Refs, *index: Index | int) -> Refs:
    """The same part of each ref, such as a stack's member or a ring's slot."""
    return {name: ref.at[index] for name, ref in refs.items()}


def _by_tile(chunks: list[Chunk], count: int) -> list[list[Chunk]]:
    return [chunks[first : first + count] for first in range(0, len(chunks), count)]
