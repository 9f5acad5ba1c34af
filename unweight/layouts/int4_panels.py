"""The CPU's layout for INT4, cut into the same panels of 64 rows as any other matrix.

`codes` is [panels, in / 8, 64]: the checkpoint's words, with a panel's rows side by side. The scales are a
BF16 matrix like any other, in coded or dense panels. cpu/int4.h reads the same bytes.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, BFloat16, Int

from unweight.layouts.panels import ROWS, CodedPanels, DensePanels, grid
from unweight.packed import Arrays, Layout, Packed, Shape
from unweight.quantized import WORD, Quantized, QuantizedLayout, scales_shape


@dataclasses.dataclass(frozen=True)
class Int4Panels(QuantizedLayout):
    @property
    def scales(self) -> Layout:
        return DensePanels() if self.capacity is None else CodedPanels(self.capacity)

    @classmethod
    def capacities(cls, shape: Shape) -> tuple[int, ...]:
        return CodedPanels.capacities(scales_shape(shape))

    @classmethod
    def count_escapes(cls, scales: BFloat16[Array, "out groups"]) -> Int[Array, ""]:
        return CodedPanels.count_escapes(scales)

    def abstract(self, shape: Shape, dtype: np.dtype) -> Arrays:
        codes = jax.ShapeDtypeStruct((grid(shape)[0], shape[1] // WORD, ROWS), jnp.int32)
        return {"codes": codes, **self.scales.abstract(scales_shape(shape), dtype)}

    def encode(self, w: Quantized) -> Arrays:  # type: ignore[override]
        return {"codes": arrange_codes(w.codes), **self.scales.encode(w.scales)}

    def unpack_rows(self, packed: Packed, start: Int[Array, ""] | int, rows: int) -> Quantized:
        codes = jax.lax.dynamic_slice_in_dim(packed.arrays["codes"], start // ROWS, -(-rows // ROWS))
        scales = dataclasses.replace(packed, shape=scales_shape(packed.shape), layout=self.scales)
        return Quantized(
            rearrange(codes, "p word row -> (p row) word")[:rows],
            self.scales.decode_rows(scales, start, rows),
        )


@jax.jit
def arrange_codes(codes: Int[Array, "out words"]) -> Int[Array, "panels words 64"]:
    return rearrange(
        jnp.pad(codes, ((0, -len(codes) % ROWS), (0, 0))), "(p row) word -> p word row", row=ROWS
    )
