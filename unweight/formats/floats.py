"""Unquantised weights, held dense or losslessly compressed."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from unweight.backend import Backend
from unweight.formats.base import SPREAD, Part, WeightFormat
from unweight.layouts.plain import Plain
from unweight.packed import Layout, Shape

WEIGHTS_PER_OUTLIER = 4096


@dataclasses.dataclass(frozen=True)
class Dense(WeightFormat):
    """bfloat16, float16 or float32 weights at their full width."""

    name = "dense"
    parts = (Part(),)

    def assemble(self, *parts: Any) -> Any:
        return parts[0]

    def held_as(self, floats: WeightFormat) -> WeightFormat:
        return floats

    def layouts(self, shape: Shape, dtype: np.dtype, backend: Backend, escapes: int) -> list[Layout]:
        return [backend.dense_layout(shape, dtype)]

    def sample(
        self, random: np.random.Generator, shape: Shape, dtype: np.dtype, outliers: bool
    ) -> tuple[Any, np.ndarray]:
        rows = SPREAD * random.standard_normal(shape, np.float32)
        if outliers:
            places = [0, *random.integers(rows.size, size=rows.size // WEIGHTS_PER_OUTLIER), rows.size - 1]
            rows.flat[places] = SPREAD * np.resize([2.0**9, 2.0**-30, -(2.0**9)], len(places))
        weights = rows.astype(dtype)
        return weights, weights


@dataclasses.dataclass(frozen=True)
class Coded(Dense):
    """bfloat16 weights in about 12 bits. Other dtypes stay dense, as does a matrix that would not shrink."""

    name = "unweight"

    def layouts(self, shape: Shape, dtype: np.dtype, backend: Backend, escapes: int) -> list[Layout]:
        dense, capacities = backend.dense_layout(shape, dtype), backend.coded.capacities(shape)
        if dtype != jnp.bfloat16 or not capacities:
            return [dense]
        return [dense, Plain(), *[backend.coded(room) for room in capacities if room >= escapes][:1]]

    def count_escapes(
        self, matrix: Any, backend: Backend, device: jax.Device | None = None
    ) -> Int[Array, ""]:
        return backend.count_escapes(jax.device_put(matrix, device))


DENSE, CODED = Dense(), Coded()
