"""The GPU's layout for INT4: codes in the order of wgmma's left operand, and scales in 10 bits.

Strips and tiles are as in `Fragments`, and four tiles make a span. A thread holds eight codes of a row in one
word, so that one mask takes a pair of them. A row has two scales in a tile, which are a pair too. A scale
keeps its low byte, and its high byte becomes a 2-bit distance from the base of its row: a window of eight
octaves. A pair with a scale outside the window escapes, as a pair of weights does in `Fragments`.

| array | shape | holds |
| --- | --- | --- |
| `codes` | strips, 8 x spans, 256 | each tile's words [64, 8], in lines as long as one copy may take |
| `lows` | strips, 2 x spans, 64 | of each row, the low bytes of two pairs in a word |
| `highs` | strips, spans, 64 | of each row, a span's eight distances |
| `bases` | strips, 64 | each row's lowest high byte |
| `escapes`, `starts` | | as in `Fragments`, with a start for each span |
| `scales` | strips, 4 x spans, 64 | dense scales, in place of all but `codes`: each row's pairs |
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, BFloat16, Int, UInt32

from unweight.layouts import escapes
from unweight.layouts.fragments import CHUNK_PAIRS, CHUNK_SHAPE, CHUNKS, LINE_WORDS, TILE
from unweight.layouts.plain import as_bits, as_floats
from unweight.packed import Arrays, Packed, Shape
from unweight.quantized import GROUP, WORD, Quantized, QuantizedLayout

SPAN_TILES = 4
SPAN = SPAN_TILES * TILE
SPAN_PAIRS = SPAN_TILES * TILE  # of scales
SPAN_LINES = SPAN_TILES * CHUNK_PAIRS // LINE_WORDS
SCALES_PER_ESCAPE = (1024, 128, 32)  # an escape takes 64 bits, so the last makes 12 bits a scale

_WINDOW = 4
_ZEROS = np.uint32(0x88888888)  # the codes of padding
_LOW_BYTES, _DISTANCES = np.uint32(0x00FF00FF), np.uint32(0x03000300)
# Columns within a tile are ordered as in `fragments.from_chunks`.
_STORED = "(strip row) (tile chunk half) (thread pair)"
_RESIDENT = "strip tile row (thread half) (pair chunk)"
_SIZES = {"row": TILE, "chunk": CHUNKS, "half": 2, "pair": 2}


@dataclasses.dataclass(frozen=True)
class Int4Fragments(QuantizedLayout):
    @classmethod
    def capacities(cls, shape: Shape) -> tuple[int, ...]:
        strips, spans = count_spans(shape)
        pairs = strips * spans * SPAN_PAIRS
        if not 0 < pairs < escapes.END:
            return ()
        return tuple(sorted({max(2 * pairs // scales, 8) for scales in SCALES_PER_ESCAPE}))

    @classmethod
    def count_escapes(cls, scales: BFloat16[Array, "out groups"]) -> Int[Array, ""]:
        return jnp.count_nonzero(_code(as_bits(scales))[2])

    def abstract(self, shape: Shape, dtype: np.dtype) -> Arrays:
        strips, spans = count_spans(shape)
        codes = {"codes": jax.ShapeDtypeStruct((strips, spans * SPAN_LINES, LINE_WORDS), jnp.uint32)}
        if self.capacity is None:
            return codes | {"scales": jax.ShapeDtypeStruct((strips, spans * SPAN_TILES, TILE), jnp.uint32)}
        return codes | {
            "lows": jax.ShapeDtypeStruct((strips, spans * 2, TILE), jnp.uint32),
            "highs": jax.ShapeDtypeStruct((strips, spans, TILE), jnp.uint16),
            "bases": jax.ShapeDtypeStruct((strips, TILE), jnp.uint8),
            "escapes": jax.ShapeDtypeStruct((self.capacity + 1, 2), jnp.int32),
            "starts": jax.ShapeDtypeStruct((strips, spans), jnp.int32),
        }

    def encode(self, w: Quantized) -> Arrays:  # type: ignore[override]
        padding = ((0, -w.shape[0] % TILE), (0, -w.shape[1] % SPAN // WORD))
        arrays = {"codes": _reorder(jnp.pad(as_bits(w.codes), padding, constant_values=_ZEROS), to=_RESIDENT)}
        if self.capacity is None:
            arrays["scales"] = _to_pairs(as_bits(w.scales))
        else:
            coded, arrays["bases"], flips = _code(as_bits(w.scales))
            pairs = jnp.unstack(coded, axis=2)
            arrays["lows"] = jnp.stack(
                [pairs[i] & _LOW_BYTES | (pairs[i + 1] & _LOW_BYTES) << 8 for i in (0, 2)], axis=2
            )
            halves = jnp.stack([(pair & _DISTANCES) >> 8 - 2 * i for i, pair in enumerate(pairs)]).sum(axis=0)
            arrays["highs"] = halves & 0xFF | halves >> 8
            listed, arrays["starts"] = escapes.append(escapes.empty(self.capacity), flips, 0, SPAN_PAIRS)
            arrays["escapes"] = listed.entries
        wanted = self.abstract(w.shape, w.scales.dtype)
        return {name: arrays[name].reshape(each.shape).astype(each.dtype) for name, each in wanted.items()}

    def unpack_rows(self, packed: Packed, start: Int[Array, ""] | int, rows: int) -> Quantized:
        first, columns = start // TILE, packed.shape[1]
        strips, spans = count_spans((rows, columns))

        def block(name: str, *shape: int) -> Array:
            return jax.lax.dynamic_slice_in_dim(packed.arrays[name], first, strips).reshape(strips, *shape)

        if self.capacity is None:
            pairs = block("scales", spans, SPAN_TILES, TILE)
        else:
            lows = jnp.unstack(block("lows", spans, 2, TILE), axis=2)
            coded = unpack_scales(lows, block("highs", spans, TILE), spread(block("bases", 1, TILE)))
            pairs = escapes.patch(jnp.stack(coded, axis=2), packed.arrays, first)
        halves = jnp.stack([pairs & 0xFFFF, pairs >> 16], axis=-1).astype(jnp.uint16)
        scales = rearrange(halves, "strip span tile row half -> (strip row) (span tile half)")
        codes = _reorder(block("codes", -1, *CHUNK_SHAPE), to=_STORED)
        return Quantized(
            jax.lax.bitcast_convert_type(codes[:rows, : columns // WORD], jnp.int32),
            as_floats(scales[:rows, : columns // GROUP], packed.dtype),
        )


def count_spans(shape: Sequence[int]) -> tuple[int, int]:
    """The strips of a matrix, and the spans of each."""
    return -(-shape[0] // TILE), -(-shape[1] // SPAN)


def span_bytes(coded: bool) -> int:
    """The bytes of a span's codes and scales."""
    return SPAN_LINES * LINE_WORDS * 4 + 2 * SPAN_PAIRS * (10 if coded else 16) // 8


def spread(bases: Int[Array, "*rows"]) -> UInt32[Array, "*rows"]:
    """A base in the high bytes of both scales of a pair."""
    return bases.astype(jnp.uint32) * np.uint32(0x01000100)


def unpack_scales(lows: Sequence[Array], highs: Array, offsets: UInt32[Array, "*rows"]) -> list[Array]:
    """A span's four pairs, but for their escapes. The kernel runs this on registers."""
    highs = highs.astype(jnp.uint32)
    highs = (highs | highs << 8) & _LOW_BYTES
    bytes_ = [part & _LOW_BYTES for low in lows for part in (low, low >> 8)]
    return [(low | (highs << 8 - 2 * i) & _DISTANCES) + offsets for i, low in enumerate(bytes_)]


def _reorder(words: UInt32[Array, "..."], to: str) -> UInt32[Array, "..."]:
    shifts = 4 * jnp.arange(WORD, dtype=jnp.uint32)
    pattern = f"{_RESIDENT if to == _STORED else _STORED} -> {to}"
    return (rearrange(words[..., None] >> shifts & 15, pattern, **_SIZES) << shifts).sum(axis=-1)


def _to_pairs(bits: Int[Array, "out groups"]) -> UInt32[Array, "strips spans 4 64"]:
    padded = jnp.pad(bits, ((0, -len(bits) % TILE), (0, -bits.shape[1] % (SPAN // GROUP))))
    pattern = "(strip row) (span tile half) -> half strip span tile row"
    low, high = rearrange(padded.astype(jnp.uint32), pattern, row=TILE, tile=SPAN_TILES, half=2)
    return low | high << 16


def _code(bits: Int[Array, "out groups"]) -> tuple[Array, Array, Array]:
    """The pairs less their bases, the bases, and for every pair the bits that unpacking gets wrong."""
    high = (bits >> 8).astype(jnp.int32)
    # A window that holds most of a row holds its median.
    median = jnp.sort(high, axis=1)[:, high.shape[1] // 2, None]
    windows = jnp.clip(median - jnp.arange(_WINDOW), 0, 256 - _WINDOW)
    inside = ((high[:, None] - windows[..., None]).astype(jnp.uint32) < _WINDOW).sum(axis=2)
    bases = jnp.take_along_axis(windows, jnp.argmax(inside, axis=1, keepdims=True), axis=1)
    distances = jnp.where((high >= bases) & (high < bases + _WINDOW), high - bases, 0)
    # A padding scale unpacks to its base, which is finite since its low byte is zero.
    coded, flips = _to_pairs(bits & 0xFF | distances << 8), _to_pairs((high ^ (bases + distances)) << 8)
    return coded, jnp.pad(bases[:, 0], (0, -len(bits) % TILE)), flips
