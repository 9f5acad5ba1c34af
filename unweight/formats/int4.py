"""Symmetric INT4 with a bfloat16 scale for each group of 32, as compressed-tensors stores it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from unweight.backend import Backend
from unweight.formats.base import SPREAD, Part, WeightFormat
from unweight.formats.floats import CODED, DENSE
from unweight.packed import Layout, Shape
from unweight.quantized import GROUP, WORD, Quantized

ODD_SCALES = 48  # each a quarter of the last: more octaves than any layout codes


@dataclasses.dataclass(frozen=True)
class Int4(WeightFormat):
    """INT4 codes that stay packed, and scales that are held as other floats are."""

    name = "INT4"
    dtype = np.dtype(jnp.bfloat16)
    parts = (Part("_packed", np.dtype(np.int32), (1, WORD)), Part("_scale", dtype, (1, GROUP)))
    group = GROUP

    scales: WeightFormat = CODED

    def assemble(self, *parts: Any) -> Quantized:
        return Quantized(*parts)

    def held_as(self, floats: WeightFormat) -> WeightFormat:
        return Int4(floats)

    def layouts(self, shape: Shape, dtype: np.dtype, backend: Backend, escapes: int) -> list[Layout]:
        if shape[1] % GROUP:
            raise ValueError(f"an INT4 matrix needs a multiple of {GROUP} columns, not the shape {shape}")
        capacities = () if self.scales == DENSE else backend.int4.capacities(shape)
        return [backend.int4(None), *[backend.int4(room) for room in capacities if room >= escapes][:1]]

    def count_escapes(
        self, matrix: Any, backend: Backend, device: jax.Device | None = None
    ) -> Int[Array, ""]:
        return backend.count_scale_escapes(jax.device_put(matrix.scales, device))

    def sample(
        self, random: np.random.Generator, shape: Shape, dtype: np.dtype, outliers: bool
    ) -> tuple[Quantized, np.ndarray]:
        nibbles = random.integers(16, size=(shape[0], shape[1] // WORD, WORD), dtype=np.uint32)
        codes = (nibbles << 4 * np.arange(WORD, dtype=np.uint32)).sum(-1, np.uint32).view(np.int32)
        scales = SPREAD / 4 * random.uniform(0.5, 2, (shape[0], shape[1] // GROUP))
        if outliers:
            places = [0, *random.integers(scales.size, size=ODD_SCALES - 2), scales.size - 1]
            scales.flat[places] = 0.25 ** np.arange(ODD_SCALES)
        scales = scales.astype(dtype)
        weights = (nibbles.reshape(shape).astype(np.float32) - 8) * scales.repeat(GROUP, axis=1)
        return Quantized(codes, scales), weights.astype(dtype)


INT4 = Int4()
