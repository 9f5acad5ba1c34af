"""The CPU's layouts. A matrix is cut into panels of 64 rows, and a panel into lines of two columns.

A vector's lanes then hold different rows, so each output is one running sum over the columns: its order
depends on neither the batch nor the layout. cpu/panels.h reads the same bytes.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Int, Shaped, UInt8, UInt16, UInt32

from unweight.layouts.plain import as_bits, as_floats
from unweight.packed import Arrays, CodedLayout, Layout, Packed, Shape

ROWS = 64
LINE = 2 * ROWS  # weights
SAMPLE = 1 << 17  # weights that choose the table
MAX_COLUMNS = 1 << 18  # an escape has 24 bits for its place in the panel
TABLE_WORDS = 4
ESCAPE_CHUNK = 256  # escapes that the plain-JAX decoder patches at a time


def grid(shape: Shape) -> tuple[int, int]:
    """Panels, and lines in each."""
    return -(-shape[0] // ROWS), -(-shape[1] // 2)


def pad(bits: Array, value: Array | int) -> Array:
    panels, lines = grid((bits.shape[0], bits.shape[1]))
    return jnp.pad(
        bits, ((0, panels * ROWS - bits.shape[0]), (0, 2 * lines - bits.shape[1])), constant_values=value
    )


@dataclasses.dataclass(frozen=True)
class DensePanels(Layout):
    """Panels of whole weights. In BF16 a row's two columns are adjacent, as the dot product wants them."""

    @staticmethod
    def line(dtype: np.dtype) -> str:
        return "row pair" if dtype == jnp.bfloat16 else "pair row"

    def abstract(self, shape: Shape, dtype: np.dtype) -> Arrays:
        return {"lines": jax.ShapeDtypeStruct((*grid(shape), LINE), np.dtype(f"uint{8 * dtype.itemsize}"))}

    def encode(self, w: Shaped[Array, "out in"]) -> Arrays:
        pattern = f"(p row) (l pair) -> p l ({self.line(w.dtype)})"
        return {"lines": rearrange(pad(as_bits(w), 0), pattern, row=ROWS, pair=2)}

    def decode_rows(self, packed: Packed, start: Int[Array, ""] | int, rows: int) -> Shaped[Array, "rows in"]:
        lines = jax.lax.dynamic_slice_in_dim(packed.arrays["lines"], start // ROWS, -(-rows // ROWS))
        bits = rearrange(lines, f"p l ({self.line(packed.dtype)}) -> (p row) (l pair)", pair=2)
        return as_floats(bits[:rows, : packed.shape[1]], packed.dtype)

    def lookup(self, packed: Packed, ids: Int[Array, " ids"]) -> Shaped[Array, "ids in"]:
        row, pair = ids[:, None] % ROWS, jnp.arange(2)
        places = 2 * row + pair if packed.dtype == jnp.bfloat16 else ROWS * pair + row
        bits = rearrange(packed.arrays["lines"][ids[:, None] // ROWS, :, places], "i pair l -> i (l pair)")
        return as_floats(bits[:, : packed.shape[1]], packed.dtype)


@dataclasses.dataclass(frozen=True)
class CodedPanels(CodedLayout):
    """Panels in which a weight is its low byte and a 4-bit index into a table of the 16 commonest high bytes.

    lines    a line's 128 low bytes, then its indices in 64 bytes: rows 0 to 31 in the low nibbles. Within
             each 32 rows the bytes are ordered so that interleaving them in 16-byte lanes sorts the rows.
    index    the three parts below, in one array: each argument of a program costs time at every step.
    table    16 bytes.
    starts   where each panel's escapes begin.
    escapes  for each weight whose high byte is not in the table, `place << 8 | high byte`, ascending in
             each panel, where the place counts the panel's weights line by line.
    """

    @classmethod
    def capacities(cls, shape: Shape) -> tuple[int, ...]:
        weights = shape[0] * shape[1]
        if shape[1] > MAX_COLUMNS or weights == 0:
            return ()
        return tuple(-(-weights // share) for share in (2048, 512, 128, 32, 10))

    @classmethod
    def count_escapes(cls, w: Shaped[Array, "out in"]) -> Int[Array, ""]:
        bits = as_bits(w)
        return (codes_of(choose_table(bits))[bits >> 8] < 0).sum(dtype=jnp.int32)

    def abstract(self, shape: Shape, dtype: np.dtype) -> Arrays:
        panels, lines = grid(shape)
        return {
            "lines": jax.ShapeDtypeStruct((panels, lines, LINE * 3 // 2), jnp.uint8),
            "index": jax.ShapeDtypeStruct((TABLE_WORDS + panels + 1 + self.capacity,), jnp.uint32),
        }

    def encode(self, w: Shaped[Array, "out in"]) -> Arrays:
        table = choose_table(as_bits(w))
        # Padding takes the table's first entry, so it never escapes; with a low byte of 0 it is finite.
        bits = pad(as_bits(w), table[0].astype(jnp.uint16) << 8)
        bits = rearrange(bits, "(p row) (l pair) -> p (l row pair)", row=ROWS, pair=2)
        codes = codes_of(table)[bits >> 8]
        counts = (codes < 0).sum(axis=1, dtype=jnp.int32)
        panel, place = jnp.nonzero(codes < 0, size=self.capacity)
        escapes = place.astype(jnp.uint32) << 8 | (bits[panel, place] >> 8).astype(jnp.uint32)
        low, nibbles = (
            rearrange(
                a.astype(jnp.uint8), "p (l half u lane i) -> half p l (lane u i)", half=2, u=2, lane=4, i=8
            )
            for a in (bits, jnp.maximum(codes, 0))
        )
        index = Index(
            jax.lax.bitcast_convert_type(table.reshape(TABLE_WORDS, 4), jnp.uint32),
            jnp.pad(jnp.cumsum(counts), (1, 0)).astype(jnp.uint32),
            jnp.where(jnp.arange(self.capacity) < counts.sum(), escapes, 0),
        )
        return {
            "lines": jnp.concatenate([low[0], low[1], nibbles[0] | nibbles[1] << 4], axis=-1),
            "index": jnp.concatenate(index),
        }

    def decode_rows(self, packed: Packed, start: Int[Array, ""] | int, rows: int) -> Shaped[Array, "rows in"]:
        first, panels = start // ROWS, -(-rows // ROWS)
        lines = jax.lax.dynamic_slice_in_dim(packed.arrays["lines"], first, panels)
        codes = jnp.concatenate([lines[..., LINE:] & 15, lines[..., LINE:] >> 4], axis=-1)
        bits = rearrange(
            join(packed, codes, lines[..., :LINE]),
            "p l (half lane u row pair) -> (p half u lane row) (l pair)",
            **{"half": 2, "lane": 4, "u": 2, "pair": 2},
        )
        top = jnp.arange(panels) * ROWS
        bits = patch(packed, bits, first + jnp.arange(panels), lambda row: top[:, None] + row)
        return as_floats(bits[:rows, : packed.shape[1]], packed.dtype)

    def lookup(self, packed: Packed, ids: Int[Array, " ids"]) -> Shaped[Array, "ids in"]:
        panel, row = ids[:, None] // ROWS, ids[:, None] % ROWS
        half, byte = row // 32, row % 16 // 4 * 16 + row % 32 // 16 * 8 + row % 4 * 2 + jnp.arange(2)
        lines = packed.arrays["lines"]
        codes = lines[panel, :, LINE + byte] >> (4 * half[..., None]).astype(jnp.uint8) & 15
        bits = rearrange(join(packed, codes, lines[panel, :, ROWS * half + byte]), "i pair l -> i (l pair)")
        own = jnp.arange(len(ids))[:, None]
        bits = patch(packed, bits, panel[:, 0], lambda escaped: jnp.where(escaped == row, own, len(ids)))
        return as_floats(bits[:, : packed.shape[1]], packed.dtype)


class Index(NamedTuple):
    table: UInt32[Array, " 4"]
    starts: UInt32[Array, " panels+1"]
    escapes: UInt32[Array, " capacity"]

    @classmethod
    def of(cls, packed: Packed) -> "Index":
        return cls(*jnp.split(packed.arrays["index"], [TABLE_WORDS, TABLE_WORDS + grid(packed.shape)[0] + 1]))


def choose_table(bits: UInt16[Array, "out in"]) -> UInt8[Array, " 16"]:
    sample = bits.reshape(-1)[:: bits.size // SAMPLE | 1] >> 8
    return jnp.argsort(-jnp.bincount(sample.astype(jnp.int32), length=256), stable=True)[:16].astype(
        jnp.uint8
    )


def codes_of(table: UInt8[Array, " 16"]) -> Int[Array, " 256"]:
    """Each high byte's index in the table, or -1."""
    return jnp.full(256, -1, jnp.int8).at[table.astype(jnp.int32)].set(jnp.arange(16, dtype=jnp.int8))


def join(packed: Packed, codes: UInt8[Array, "*weights"], low: UInt8[Array, "*weights"]) -> Array:
    table = jax.lax.bitcast_convert_type(Index.of(packed).table, jnp.uint8).reshape(-1)
    return table.astype(jnp.uint16)[codes] << 8 | low


def patch(
    packed: Packed, bits: Array, panels: Int[Array, " panels"], row_of: Callable[[Array], Array]
) -> Array:
    """Write the panels' escapes into `bits`. `row_of` maps a panel's row to a row of `bits`, or beyond."""
    _, starts, listed = Index.of(packed)
    begin, end = (starts[at, None].astype(jnp.int32) for at in (panels, panels + 1))

    def patch_chunk(chunk: Array, bits: Array) -> Array:
        index = begin + chunk * ESCAPE_CHUNK + jnp.arange(ESCAPE_CHUNK)
        escapes = listed.at[index].get(mode="clip")
        place = (escapes >> 8).astype(jnp.int32)
        row = jnp.where(index < end, row_of(place % LINE // 2), len(bits))
        weight = bits.at[row, place // LINE * 2 + place % 2]
        return weight.set(weight.get(mode="clip") & 255 | escapes.astype(jnp.uint16) << 8, mode="drop")

    return jax.lax.fori_loop(0, -(-(end - begin).max() // ESCAPE_CHUNK), patch_chunk, bits)
