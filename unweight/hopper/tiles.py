"""Rebuilding one tile of `Fragments` in a warpgroup's registers: the part that all the kernels share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector
from jaxtyping import Array, Int, Shaped, UInt32

from unweight.layouts import fragments
from unweight.layouts.fragments import CHUNK_PAIRS, CHUNK_SHAPE, CHUNKS, PLANES, TILE, TILE_LINES, TILE_PAIRS

Ref: TypeAlias = Any
Chunk: TypeAlias = UInt32[Array, "64 8"]


class Cursor(NamedTuple):
    """The next entry in the list of escapes, and the position of its pair."""

    entry: Int[Array, ""]
    position: Int[Array, ""]


class StripReader:
    """Rebuilds consecutive tiles of one strip, in a kernel. `matrix` holds refs to the layout's arrays."""

    def __init__(self, matrix: dict[str, Ref], strip: Int[Array, ""], interpret: bool) -> None:
        self._escapes, self._starts, self._strip = matrix["escapes"], matrix["starts"], strip
        self._interpret = interpret
        bases = _load(matrix["bases"].at[strip], plgpu.Layout.WGMMA.reduce(1))
        offsets = jax.lax.broadcast_in_dim(fragments.spread(bases), CHUNK_SHAPE, (0,))
        self._offsets = plgpu.layout_cast(offsets, plgpu.Layout.WGMMA)
        row, word = (
            plgpu.broadcasted_iota(jnp.int32, CHUNK_SHAPE, axis, layout=plgpu.Layout.WGMMA) for axis in (0, 1)
        )
        self._places = row * CHUNK_SHAPE[1] + word

    def seek(self, tile: Int[Array, ""]) -> Cursor:
        entry = self._starts[self._strip, tile]
        return Cursor(entry, self._escapes[entry, 0])

    def load(self, lines: Ref) -> list[list[Chunk]]:
        """The planes of each tile in some lines of `words`. A warp reads 256 adjacent bytes at a time."""
        count = lines.shape[0] // TILE_LINES * PLANES
        if self._interpret:  # the interpreter cannot reshape a ref
            planes = list(lines[...].reshape(count, *CHUNK_SHAPE))
        else:
            refs = lines.reshape(count, *CHUNK_SHAPE)
            planes = [_load(refs.at[i], plgpu.Layout.WGMMA) for i in range(count)]
        return [planes[first : first + PLANES] for first in range(0, count, PLANES)]

    def rebuild(
        self, planes: Sequence[Chunk], tile: Int[Array, ""], cursor: Cursor, dtype: Any = jnp.bfloat16
    ) -> tuple[Shaped[Array, "64 64"], Cursor]:
        """The tile's exact bits as wgmma's left operand, and the cursor at the next tile."""
        end = (self._strip * self._starts.shape[1] + tile + 1) * TILE_PAIRS

        def patch(state: tuple[list[Chunk], Cursor]) -> tuple[list[Chunk], Cursor]:
            # Registers cannot be indexed, so every one is offered the flips and all but one decline.
            chunks, (entry, position) = state
            flips = self._escapes[entry, 1].astype(jnp.uint32)
            flips = jnp.where(self._places == position & (CHUNK_PAIRS - 1), flips, np.uint32(0))
            target = position & (TILE_PAIRS - CHUNK_PAIRS)
            masks = [jnp.where(target == i * CHUNK_PAIRS, ~np.uint32(0), np.uint32(0)) for i in range(CHUNKS)]
            chunks = [chunk ^ (flips & mask) for chunk, mask in zip(chunks, masks, strict=True)]
            return chunks, Cursor(entry + 1, self._escapes[entry + 1, 0])

        chunks = fragments.unpack(planes, self._offsets)
        chunks, cursor = jax.lax.while_loop(lambda state: state[1].position < end, patch, (chunks, cursor))
        return (join_in_jnp if self._interpret else _join)(chunks, dtype), cursor


def join_in_jnp(chunks: Sequence[Chunk], dtype: Any) -> Shaped[Array, "64 64"]:
    """What `_join` means, for the interpreter, which cannot run `inline_mgpu`."""
    return jax.lax.bitcast_convert_type(fragments.from_chunks(jnp.stack(chunks)[None, None]), dtype)


def rename_registers(chunks: Sequence[np.ndarray], word_of: Callable[[Any, int], Any]) -> np.ndarray:
    """One thread's 16 registers of a tile. Of each chunk it holds two rows, as vectors of two words."""
    words = [word_of(row, half) for chunk in chunks for half in range(2) for row in chunk.flat]
    return np.fromiter(words, object).reshape(mgpu.WGMMA_LAYOUT.registers_shape((TILE, TILE)))


def _join(chunks: Sequence[Chunk], dtype: Any) -> Shaped[Array, "64 64"]:
    """Pallas cannot bitcast across widths. This only renames registers, and costs no instruction."""

    @plgpu.inline_mgpu(
        arg_types=(plgpu.Layout.WGMMA,) * CHUNKS,
        return_type=plgpu.ShapeDtypeStruct((TILE, TILE), dtype, layout=plgpu.Layout.WGMMA),
    )
    def join(_: Any, *arrays: Any) -> Any:
        pair = ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(dtype))
        registers = rename_registers(
            [array.registers for array in arrays],
            lambda words, index: llvm.bitcast(pair, vector.extract(words, [], [index])),
        )
        signed = mgpu.utils.is_signed(dtype)
        return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=signed)

    return join(*chunks)


def _load(ref: Ref, layout: Any) -> Array:
    """Plain loads: a warp's words are adjacent already, and need no swizzle to avoid bank conflicts."""
    return plgpu.load(ref, layout=layout, optimized=False)  # type: ignore[call-arg]  # older in JAX 0.10
