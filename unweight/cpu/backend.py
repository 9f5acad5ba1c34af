"""The calls into the C++ library."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from unweight.backend import Backend
from unweight.cpu import choices
from unweight.cpu.library import PATHS
from unweight.layouts.panels import ROWS, CodedPanels, DensePanels, grid
from unweight.layouts.plain import Plain
from unweight.packed import Arrays, Layout, Packed, Shape

LAYOUTS = (Plain, DensePanels, CodedPanels)  # numbered as in kernels.h
DTYPES = ("bfloat16", "float16", "float32")  # numbered as in paths.h
PARTS = ("weights", "lines", "table", "starts", "escapes")  # the order of a layout's arrays in a call
MAX_CHUNK_COLUMNS = 512


@dataclasses.dataclass(frozen=True)
class Cpu(Backend):
    """Each output is one running float32 sum over the columns.

    So on one path a row of results has the same bits in any batch, with any tuning and number of threads,
    from compressed and from dense weights.
    """

    path: str = "portable"
    threads: int = 1

    @property
    def name(self) -> str:
        return f"cpu-{self.path}"

    def reads(self, layout: Layout) -> bool:
        return type(layout) in LAYOUTS

    def candidates(self, shape: Shape, tokens: int) -> tuple[choices.Loops, ...]:
        return choices.candidates(self.bucket(tokens))

    def dense_layout(self, shape: Shape, dtype: np.dtype) -> Layout:
        """Panels, unless their padding would add more than an eighth."""
        panels, lines = grid(shape)
        return DensePanels() if 0 < 8 * panels * ROWS * 2 * lines <= 9 * shape[0] * shape[1] else Plain()

    @functools.partial(jax.jit, static_argnums=0)
    def count_escapes(self, w: Shaped[Array, "out in"]) -> Int[Array, ""]:
        return self.call("unweight_count", jax.ShapeDtypeStruct((), jnp.int32), w)

    def encode(self, w: Shaped[Array, "out in"], layout: Layout) -> Arrays:
        if layout.quantized:
            return super().encode(w, layout)
        return layout.encode(w) if isinstance(layout, Plain) else self.encode_panels(w, layout)

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def encode_panels(self, w: Shaped[Array, "out in"], layout: Layout) -> Arrays:
        shape = (w.shape[0], w.shape[1])
        arrays = layout.abstract(shape, w.dtype)
        names = [name for name in PARTS if name in arrays]
        results = self.call(
            "unweight_encode", [arrays[name] for name in names], w, **describe(shape, w.dtype, layout)
        )
        return dict(zip(names, results, strict=True))

    def decode(self, packed: Packed) -> Shaped[Array, "out in"]:
        if not packed.compressed:
            return super().decode(packed)
        return self.call_on("unweight_decode", jax.ShapeDtypeStruct(packed.shape, packed.dtype), packed)

    def matmul(self, x: Float[Array, "tokens in"], packed: Packed) -> Float[Array, "tokens out"]:
        tokens, columns = x.shape
        out = jax.ShapeDtypeStruct((tokens, packed.shape[0]), jnp.float32)
        # Scratch for x in the kernel's order. XLA owns it, so no two calls share any.
        scratch = jax.ShapeDtypeStruct((tokens, columns + MAX_CHUNK_COLUMNS), jnp.float32)
        loops = dataclasses.asdict(self.choice(packed.shape, tokens))
        return self.call_on("unweight_matmul", [out, scratch], packed, x, **loops)[0]

    def call_on(self, handler: str, results: Any, packed: Packed, *operands: Array, **attributes: int) -> Any:
        arrays = [packed.arrays[name] for name in PARTS if name in packed.arrays]
        return self.call(
            handler,
            results,
            *operands,
            *arrays,
            **describe(packed.shape, packed.dtype, packed.layout),
            **attributes,
        )

    def call(self, handler: str, results: Any, *operands: Array, **attributes: int) -> Any:
        attributes |= {"path": PATHS.index(self.path), "threads": self.threads}
        call = jax.ffi.ffi_call(handler, results, vmap_method="sequential")
        return call(*operands, **{name: np.int64(value) for name, value in attributes.items()})


def describe(shape: Shape, dtype: np.dtype, layout: Layout) -> dict[str, int]:
    return {
        "rows": shape[0],
        "columns": shape[1],
        "dtype": DTYPES.index(dtype.name),
        "layout": LAYOUTS.index(type(layout)),
    }
