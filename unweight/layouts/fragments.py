"""The GPU's layout: 12 bits a weight, in the order in which Hopper's tensor cores take their left operand.

A matrix is cut into strips of 64 rows, and a strip into tiles of 64 columns. A weight keeps its sign and
mantissa, and its exponent becomes a 4-bit distance from the base of its row. That leaves four spare bits in
each half of a 32-bit pair of weights, so three pairs carry a fourth: a tile's four chunks of 16 columns lie
in three planes of words. A pair that has an exponent outside its row's window escapes: a sorted list holds
its position and the bits to flip once it is unpacked.

| array | shape | holds |
| --- | --- | --- |
| `words` | strips, 6 x tiles, 256 | each tile's planes [3, 64, 8], in lines as long as one copy may take |
| `bases` | strips, 64 | each row's lowest exponent |
| `escapes` | capacity + 1, 2 | position and flips: see escapes.py |
| `starts` | strips, tiles | how many escapes come before each tile |
"""

import dataclasses
from collections.abc import Sequence

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped, UInt, UInt16, UInt32

from unweight.layouts import escapes
from unweight.layouts.plain import as_bits, as_floats
from unweight.packed import Arrays, CodedLayout, Packed, Shape

TILE = 64
PLANES, CHUNKS = 3, 4
CHUNK_SHAPE = (TILE, 8)
CHUNK_PAIRS = TILE * 8
TILE_PAIRS = CHUNKS * CHUNK_PAIRS
LINE_WORDS = 256
TILE_LINES = PLANES * CHUNK_PAIRS // LINE_WORDS

# Real matrices need a fifth of the first. A kernel spends about as long on one escape as on half a tile, so
# a matrix that overflows the last is better left dense.
WEIGHTS_PER_ESCAPE = (2048, 512, 128)
BLOCK_WEIGHTS = 1 << 22  # the most weights that encoding works on at a time, unless one strip has more

_WINDOW = 16
_KEPT = np.uint32(0x87FF87FF)  # of both weights: sign, exponent code and mantissa
# Where the spare bits of each plane (11 to 14 of both halves) belong in the fourth pair.
_FROM_FIRST, _FROM_SECOND, _FROM_THIRD = np.uint32(0x80078007), np.uint32(0x00780078), np.uint32(0x07800780)


@dataclasses.dataclass(frozen=True)
class Fragments(CodedLayout):
    @classmethod
    def capacities(cls, shape: Shape) -> tuple[int, ...]:
        strips, tiles = count_tiles(shape)
        pairs = strips * tiles * TILE_PAIRS
        if not 0 < pairs < escapes.END:
            return ()
        return tuple(sorted({max(2 * pairs // weights, 16) for weights in WEIGHTS_PER_ESCAPE}))

    @classmethod
    def count_escapes(cls, w: Shaped[Array, "out in"]) -> Int[Array, ""]:
        bits = as_bits(w)
        return jax.lax.map(lambda rows: jnp.count_nonzero(_code(bits, rows)[2]), _blocks(w.shape)).sum()

    def abstract(self, shape: Shape, dtype: np.dtype) -> Arrays:
        strips, tiles = count_tiles(shape)
        return {
            "words": jax.ShapeDtypeStruct((strips, tiles * TILE_LINES, LINE_WORDS), jnp.uint32),
            "bases": jax.ShapeDtypeStruct((strips, TILE), jnp.uint32),
            "escapes": jax.ShapeDtypeStruct((self.capacity + 1, 2), jnp.int32),
            "starts": jax.ShapeDtypeStruct((strips, tiles), jnp.int32),
        }

    def encode(self, w: Shaped[Array, "out in"]) -> Arrays:
        bits, abstract = as_bits(w), self.abstract((w.shape[0], w.shape[1]), w.dtype)
        tiles = count_tiles(w.shape)[1]

        def encode_block(listed: escapes.Listed, rows: Array) -> tuple[escapes.Listed, Arrays]:
            words, bases, flips = _code(bits, rows)
            listed, starts = escapes.append(listed, flips, rows[0] // TILE * tiles * TILE_PAIRS, TILE_PAIRS)
            return listed, {"words": words, "bases": bases, "starts": starts}

        listed, blocks = jax.lax.scan(encode_block, escapes.empty(self.capacity), _blocks(w.shape))
        arrays = {name: array.reshape(abstract[name].shape) for name, array in blocks.items()}
        return arrays | {"escapes": listed.entries}

    def decode_rows(self, packed: Packed, start: Int[Array, ""] | int, rows: int) -> Shaped[Array, "rows in"]:
        arrays, first = packed.arrays, start // TILE
        strips, tiles = count_tiles((rows, packed.shape[1]))
        words, bases = (
            jax.lax.dynamic_slice_in_dim(arrays[name], first, strips) for name in ("words", "bases")
        )
        planes = words.reshape(strips, tiles, PLANES, *CHUNK_SHAPE)
        bits = from_chunks(escapes.patch(_unpack_planes(planes, bases[:, None, :, None]), arrays, first))
        return as_floats(bits[:rows, : packed.shape[1]], packed.dtype)

    def lookup(self, packed: Packed, ids: Int[Array, " ids"]) -> Shaped[Array, "ids in"]:
        arrays, (strips, tiles) = packed.arrays, count_tiles(packed.shape)
        strip, row = jnp.divmod(ids.astype(jnp.int32), TILE)
        planes = arrays["words"].reshape(strips, tiles, PLANES, *CHUNK_SHAPE)[strip, :, :, row, None]
        pairs = _unpack_planes(planes, arrays["bases"][strip, row].reshape(-1, 1, 1, 1))

        # Every pair searches the list: a loop over a row's escapes would make a GPU wait for its host.
        in_strip = jnp.arange(tiles * TILE_PAIRS, dtype=jnp.int32).reshape(tiles, CHUNKS, *CHUNK_SHAPE)
        wanted = in_strip[:, :, :1] + (strip * tiles * TILE_PAIRS + row * CHUNK_SHAPE[1]).reshape(
            -1, 1, 1, 1, 1
        )
        positions, flips = arrays["escapes"].T
        nearest = jnp.searchsorted(positions, wanted, method="scan_unrolled")
        pairs ^= jnp.where(positions[nearest] == wanted, flips[nearest], 0).astype(jnp.uint32)
        return as_floats(from_chunks(pairs)[:, : packed.shape[1]], packed.dtype)


def count_tiles(shape: Sequence[int]) -> tuple[int, int]:
    """The strips of a matrix, and the tiles of each."""
    return -(-shape[0] // TILE), -(-shape[1] // TILE)


def spread(bases: UInt32[Array, "*rows"]) -> UInt32[Array, "*rows"]:
    """A base in the exponent fields of both weights of a pair."""
    return bases * np.uint32(0x00800080)


def unpack(planes: Sequence[UInt32[Array, "*pairs"]], offsets: UInt32[Array, "*pairs"]) -> list[Array]:
    """A tile's four chunks, but for their escapes. The kernels run this on registers."""
    first, second, third = planes
    rotated = first << 4 | first >> 28
    fourth = rotated & _FROM_FIRST | (second >> 8) & _FROM_SECOND | (third >> 4) & _FROM_THIRD
    return [coded + offsets for coded in (first & _KEPT, second & _KEPT, third & _KEPT, fourth)]


def from_chunks(
    pairs: UInt32[Array, "strips tiles 4 rows 8"], width: int = 16
) -> UInt[Array, "rows columns"]:
    """The matrix, from words whose lowest bits are two of its elements of `width` bits."""
    # Of a chunk's row, each of four threads holds two adjacent words: two columns from either half.
    weights = jnp.stack([pairs, pairs >> width], axis=-1).astype(f"uint{width}")
    pattern = "strip tile chunk row (thread half) pair -> (strip row) (tile chunk half thread pair)"
    return einops.rearrange(weights, pattern, half=2)


def to_chunks(bits: UInt32[Array, "rows columns"], width: int = 16) -> UInt32[Array, "strips tiles 4 64 8"]:
    pattern = "(strip row) (tile chunk half thread pair) -> pair strip tile chunk row (thread half)"
    low, high = einops.rearrange(bits, pattern, row=TILE, chunk=CHUNKS, half=2, thread=4, pair=2)
    return low | high << width


def _unpack_planes(planes: UInt32[Array, "strips tiles 3 rows 8"], bases: Array) -> Array:
    return jnp.stack(unpack(jnp.unstack(planes, axis=2), spread(bases)), axis=2)


def _blocks(shape: Sequence[int]) -> Int[Array, "blocks rows"]:
    """The rows of the padded matrix, in equal blocks of whole strips."""
    strips, tiles = count_tiles(shape)
    most = max(BLOCK_WEIGHTS // (tiles * TILE * TILE), 1)
    size = max(size for size in range(1, most + 1) if strips % size == 0)
    return jnp.arange(strips * TILE, dtype=jnp.int32).reshape(-1, size * TILE)


def _code(matrix: UInt16[Array, "out in"], rows: Int[Array, " rows"]) -> tuple[Array, Array, Array]:
    """A block's planes, its bases, and for every pair the bits that unpacking gets wrong."""
    bits = matrix.at[rows].get(mode="fill", fill_value=0).astype(jnp.int32)
    exponents = bits >> 7 & 0xFF
    bases = _choose_bases(exponents)
    codes = exponents - bases
    codes = jnp.where((codes >= 0) & (codes < _WINDOW), codes, 0)
    # Padding columns unpack to a finite value, since no base is above 240, and meet zeros in a matmul.
    coded, flips = (
        to_chunks(jnp.pad(part.astype(jnp.uint32), ((0, 0), (0, -bits.shape[1] % TILE))))
        for part in (bits & 0x807F | codes << 7, (exponents ^ (bases + codes)) << 7)
    )
    first, second, third, fourth = jnp.unstack(coded, axis=2)
    rotated = fourth & _FROM_FIRST
    planes = [
        first | rotated >> 4 | rotated << 28,
        second | (fourth & _FROM_SECOND) << 8,
        third | (fourth & _FROM_THIRD) << 4,
    ]
    return jnp.stack(planes, axis=2), bases.astype(jnp.uint32), flips


def _choose_bases(exponents: Int[Array, "rows in"]) -> Int[Array, "rows 1"]:
    """Each row's best of a few windows: up to its largest weight, near its mean, or up from zero."""
    nonzero = jnp.maximum(jnp.count_nonzero(exponents, axis=1), 1)
    mean = exponents.sum(axis=1) // nonzero
    tops = [exponents.max(axis=1), *(mean + above for above in (3, 4, 5, 6)), jnp.zeros_like(mean)]
    bases = jnp.clip(jnp.stack(tops, axis=1) - (_WINDOW - 1), 0, 256 - _WINDOW).astype(jnp.int32)
    inside = [((exponents - base[:, None]).astype(jnp.uint32) < _WINDOW).sum(axis=1) for base in bases.T]
    return jnp.take_along_axis(bases, jnp.argmax(jnp.stack(inside, axis=1), axis=1, keepdims=True), axis=1)
