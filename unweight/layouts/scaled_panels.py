"""The CPU's layouts for FP8 and MXFP4, in the same panels of 64 rows and lines of two columns as any other.

cpu/scaled.h reads the same bytes.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Int

from unweight.layouts.panels import LINE, ROWS, grid, pad
from unweight.packed import Arrays, Packed, Shape
from unweight.scaled import MX_GROUP, Fp8Layout, Mxfp4Layout, Scaled

FLAG_WORDS = ROWS // 32


def by_panel(array: Array) -> Array:
    """A matrix as [panels, columns, 64], with zeros for the rows that the last panel lacks."""
    return rearrange(jnp.pad(array, ((0, -len(array) % ROWS), (0, 0))), "(p row) c -> p c row", row=ROWS)


def panels_from(array: Array, start: Int[Array, ""] | int, rows: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(array, start // ROWS, -(-rows // ROWS))


@dataclasses.dataclass(frozen=True)
class Fp8Panels(Fp8Layout):
    """FP8 codes as they were published.

    lines    a line's 128 codes, with a row's two columns adjacent.
    scales   for each panel, a bit for each row that has a NaN code, which spares the kernel a test of every
             code. Then the float32 scales of each tile of columns: one if the panel's rows share it, or 64.
    """

    @property
    def scale_rows(self) -> int:
        return ROWS if self.tile[0] % ROWS else 1

    def abstract(self, shape: Shape, dtype: np.dtype) -> Arrays:
        words = FLAG_WORDS + -(-shape[1] // self.tile[1]) * self.scale_rows
        return {
            "lines": jax.ShapeDtypeStruct((*grid(shape), LINE), jnp.uint8),
            "scales": jax.ShapeDtypeStruct((grid(shape)[0], words), jnp.uint32),
        }

    def encode(self, w: Scaled) -> Arrays:
        codes = pad(w.codes, 0)
        is_nan = (codes & 0x7F == 0x7F).any(axis=1).reshape(-1, FLAG_WORDS, 32).astype(jnp.uint32)
        flags = (is_nan << jnp.arange(32, dtype=jnp.uint32)).sum(-1, dtype=jnp.uint32)
        scales = by_panel(jax.lax.bitcast_convert_type(w.scales, jnp.uint32))[..., : self.scale_rows]
        # XLA transposes pairs faster than bytes.
        pairs = by_panel(jax.lax.bitcast_convert_type(codes.reshape(len(codes), -1, 2), jnp.uint16))
        return {
            "lines": jax.lax.bitcast_convert_type(pairs, jnp.uint8).reshape(len(pairs), -1, LINE),
            "scales": jnp.concatenate([flags, scales.reshape(len(flags), -1)], axis=1),
        }

    def unpack_rows(self, packed: Packed, start: Int[Array, ""] | int, rows: int) -> Scaled:
        lines = panels_from(packed.arrays["lines"], start, rows)
        codes = rearrange(lines, "p l (row pair) -> (p row) (l pair)", pair=2)
        return Scaled(codes[:rows, : packed.shape[1]], self._scales(packed, start + jnp.arange(rows)))

    def gather_rows(self, packed: Packed, ids: Int[Array, " ids"]) -> Scaled:
        pairs = packed.arrays["lines"][ids[:, None] // ROWS, :, 2 * (ids[:, None] % ROWS) + jnp.arange(2)]
        codes = rearrange(pairs, "i pair l -> i (l pair)")
        return Scaled(codes[:, : packed.shape[1]], self._scales(packed, ids))

    def _scales(self, packed: Packed, ids: Int[Array, " ids"]) -> Array:
        tiles = jnp.arange(-(-packed.shape[1] // self.tile[1]))
        places = FLAG_WORDS + tiles * self.scale_rows + ids[:, None] % self.scale_rows
        bits = packed.arrays["scales"][ids[:, None] // ROWS, places]
        return jax.lax.bitcast_convert_type(bits, jnp.float32)


@dataclasses.dataclass(frozen=True)
class Mxfp4Panels(Mxfp4Layout):
    """MXFP4 codes in 4 bits, and their scales in 8.

    lines    a line's 128 codes in 64 bytes, ordered as the indices of `CodedPanels` are.
    scales   [panels, groups, 64].
    """

    def abstract(self, shape: Shape, dtype: np.dtype) -> Arrays:
        return {
            "lines": jax.ShapeDtypeStruct((*grid(shape), LINE // 2), jnp.uint8),
            "scales": jax.ShapeDtypeStruct((grid(shape)[0], shape[1] // MX_GROUP, ROWS), jnp.uint8),
        }

    def encode(self, w: Scaled) -> Arrays:
        pattern = "p l (half u lane row) -> half p l (lane u row)"
        low, high = rearrange(by_panel(w.codes), pattern, half=2, u=2, lane=4)
        lines = jnp.stack([low & 15 | high << 4, low >> 4 | high & 0xF0], axis=-1)
        return {"lines": lines.reshape(*low.shape[:2], -1), "scales": by_panel(w.scales)}

    def unpack_rows(self, packed: Packed, start: Int[Array, ""] | int, rows: int) -> Scaled:
        lines, scales = (panels_from(packed.arrays[name], start, rows) for name in ("lines", "scales"))
        first, second = lines[..., 0::2], lines[..., 1::2]
        halves = jnp.stack([first & 15 | second << 4, first >> 4 | second & 0xF0])
        codes = rearrange(halves, "half p l (lane u row) -> (p half u lane row) l", lane=4, u=2)
        return Scaled(codes[:rows], rearrange(scales, "p group row -> (p row) group")[:rows])

    def gather_rows(self, packed: Packed, ids: Int[Array, " ids"]) -> Scaled:
        panel, row = ids // ROWS, ids % ROWS
        byte, shift = row % 16 // 4 * 16 + row % 32 // 16 * 8 + row % 4 * 2, (row // 32 * 4).astype(jnp.uint8)
        first, second = (packed.arrays["lines"][panel, :, byte + at] >> shift[:, None] & 15 for at in (0, 1))
        return Scaled(first | second << 4, packed.arrays["scales"][panel, :, row])
