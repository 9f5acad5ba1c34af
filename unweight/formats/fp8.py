"""E4M3 with a scale for each block, as DeepSeek-V3 and transformers' fine-grained FP8 store it."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from unweight.backend import Backend
from unweight.formats.base import SPREAD, Part, WeightFormat
from unweight.packed import Layout, Shape
from unweight.scaled import Scaled

E4M3, E8M0 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e8m0fnu)
SCALES = tuple(map(np.dtype, (np.float32, jnp.bfloat16, np.float16, E8M0, np.uint8)))


@dataclasses.dataclass(frozen=True)
class Scales(Part):
    """The scales, which float32 holds exactly whichever way they were saved."""

    @property
    def dtypes(self) -> tuple[np.dtype, ...]:
        return SCALES

    def values(self, stored: np.ndarray) -> np.ndarray:
        return (stored.view(E8M0) if stored.dtype == np.uint8 else stored).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Fp8(WeightFormat):
    """Codes that stay at 8 bits. A decoded weight is its code times its scale, rounded to `dtype`."""

    name = "FP8"
    group = 32

    dtype: np.dtype = dataclasses.field(default=np.dtype(jnp.bfloat16))
    block: Shape = (128, 128)  # the weights that share a scale in the checkpoint
    tile: Shape = (128, 128)  # and in every shard, which is fewer if one begins inside a block

    @property
    def parts(self) -> tuple[Part, ...]:
        return Part("", E4M3), Scales("_scale_inv", np.dtype(np.float32), self.block, self.tile[1])

    @property
    def row_group(self) -> int:
        return self.tile[0]

    def assemble(self, *parts: Any) -> Scaled:
        return Scaled(parts[0].view(np.uint8), parts[1])

    def with_tile(self, tile: Shape) -> "Fp8":
        return dataclasses.replace(self, tile=tile)

    def layouts(self, shape: Shape, dtype: np.dtype, backend: Backend, escapes: int) -> list[Layout]:
        return [backend.fp8(self.tile)]

    def sample(
        self, random: np.random.Generator, shape: Shape, dtype: np.dtype, outliers: bool
    ) -> tuple[Scaled, np.ndarray]:
        codes = (64 * random.standard_normal(shape, np.float32)).clip(-448, 448).astype(E4M3).view(np.uint8)
        if outliers:
            finite = np.flatnonzero(np.arange(256) & 0x7F != 0x7F)
            codes.flat[random.integers(codes.size, size=len(finite))] = finite
        # With four bits in a scale every product is exact in bfloat16, whether or not a kernel rounds it.
        tiles = [-(-size // side) for size, side in zip(shape, self.tile, strict=True)]
        powers = round(math.log2(SPREAD / 64 / 12)) + random.integers(-1, 2, tiles)
        scales = np.ldexp(random.integers(8, 16, tiles), powers).astype(np.float32)
        scales = scales.repeat(self.tile[0], axis=0)[: shape[0]]
        weights = codes.view(E4M3).astype(np.float32) * scales.repeat(self.tile[1], axis=1)[:, : shape[1]]
        return Scaled(codes, scales), weights.astype(dtype)


FP8 = Fp8()
