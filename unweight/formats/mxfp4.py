"""MXFP4, 4-bit floats with a power of two for each group of 32, as gpt-oss stores its experts."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from unweight.backend import Backend
from unweight.formats.base import Part, WeightFormat
from unweight.packed import Layout, Shape
from unweight.scaled import MX_GROUP, Scaled

BYTE = np.dtype(np.uint8)
MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
USUAL_SCALE = 120  # gives weights of about the usual spread


@dataclasses.dataclass(frozen=True)
class Mxfp4(WeightFormat):
    """Codes that stay at 4 bits, and scales that stay at 8."""

    name = "MXFP4"
    group = MX_GROUP
    transposable = False

    dtype: np.dtype = dataclasses.field(default=np.dtype(jnp.bfloat16))

    @property
    def parts(self) -> tuple[Part, ...]:
        return Part("_blocks", BYTE, (1, 2), fold=MX_GROUP // 2), Part("_scales", BYTE, (1, MX_GROUP))

    def assemble(self, *parts: Any) -> Scaled:
        return Scaled(*parts)

    def layouts(self, shape: Shape, dtype: np.dtype, backend: Backend, escapes: int) -> list[Layout]:
        if shape[1] % MX_GROUP:
            raise ValueError(f"an MXFP4 matrix needs a multiple of {MX_GROUP} columns, not the shape {shape}")
        return [backend.mxfp4()]

    def sample(
        self, random: np.random.Generator, shape: Shape, dtype: np.dtype, outliers: bool
    ) -> tuple[Scaled, np.ndarray]:
        nibbles = random.integers(16, size=shape, dtype=np.uint8)
        scales = USUAL_SCALE + random.integers(-2, 2, (shape[0], shape[1] // MX_GROUP))
        if outliers:
            scales.flat[[0, -1]] = USUAL_SCALE + 9, USUAL_SCALE - 14
        values = np.concatenate([MAGNITUDES, -MAGNITUDES])[nibbles]
        weights = np.ldexp(values, scales.repeat(MX_GROUP, axis=1) - 127)
        return Scaled(nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scales.astype(BYTE)), weights.astype(dtype)


MXFP4 = Mxfp4()
