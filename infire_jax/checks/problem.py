"""A synthetic matmul of any size whose answer costs little: its rows and its tokens repeat."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infire_jax.engine.usage import Use
from unweight import Packed, Quantized
from unweight.backend import Backend
from unweight.packed import Arrays, CodedLayout, Layout, Shape
from unweight.quantized import GROUP, WORD, QuantizedLayout

# Primes, so that a kernel which takes the wrong strip or batch does not meet the same numbers there.
DISTINCT_ROWS, DISTINCT_TOKENS = 251, 67
SPREAD = 0.02  # of trained weights. A normal distribution also escapes about as often as they do.
WEIGHTS_PER_OUTLIER = 4096
ODD_SCALES = 48  # each a quarter of the last: more octaves than any layout codes
# Of the sum of the terms' magnitudes. Tensor cores truncate, so their float32 sums drift by up to a third
# of this over 14,336 columns. One wrong weight among those moves a sum by about four times this.
TOLERANCE = 2.0**-15


class Problem:
    """`outliers` adds weights far above and below the rest, which every coded layout has to escape."""

    def __init__(self, use: Use, outliers: bool) -> None:
        random, shape, dtype = np.random.default_rng(0), use.shape, use.dtype
        self._use = use
        self._rows = self._draw(random, (min(shape[0], DISTINCT_ROWS), shape[1]), outliers).astype(dtype)
        x = random.standard_normal((DISTINCT_TOKENS, shape[1]), np.float32)
        self._x = x.astype(dtype) if dtype == jnp.bfloat16 else x
        x, rows = self._x.astype(np.float64), self._rows.astype(np.float64)
        self._products, self._bounds = x @ rows.T, TOLERANCE * (np.abs(x) @ np.abs(rows).T)

    def _draw(self, random: np.random.Generator, shape: Shape, outliers: bool) -> np.ndarray:
        rows = SPREAD * random.standard_normal(shape, np.float32)
        if outliers:
            places = [0, *random.integers(rows.size, size=rows.size // WEIGHTS_PER_OUTLIER), rows.size - 1]
            rows.flat[places] = SPREAD * np.resize([2.0**9, 2.0**-30, -(2.0**9)], len(places))
        return rows

    def x(self, tokens: int) -> np.ndarray:
        return self._x.take(np.arange(tokens), axis=0, mode="wrap")

    def rows(self, ids: np.ndarray) -> np.ndarray:
        return self._rows[ids % len(self._rows)]

    def matrix(self, shift: int = 0) -> Any:
        """Each `shift` gives another matrix: the same rows, from that one on."""
        return self.rows(shift + np.arange(self._use.shape[0]))

    def encode(self, backend: Backend, device: jax.Device, copies: int = 1) -> list[Packed]:
        layout, encoded = self.encode_alike([jax.device_put(self.matrix(), device)] * copies, backend, device)
        return [Packed(arrays, self._use.shape, self._use.dtype, layout, backend) for arrays in encoded]

    def encode_alike(
        self, matrices: Sequence[Any], backend: Backend, device: jax.Device
    ) -> tuple[Layout, list[Arrays]]:
        """In the layout of the use, with room for the escapes of all, even where that would not pay."""
        matrices, layout = jax.device_put(matrices, device), self._use.layout
        if isinstance(layout, CodedLayout):
            layout = type(layout)(max(layout.capacity, *(int(backend.count_escapes(w)) for w in matrices)))
        elif isinstance(layout, QuantizedLayout) and layout.capacity is not None:
            escapes = (int(backend.count_scale_escapes(w.scales)) for w in matrices)
            layout = type(layout)(max(layout.capacity, *escapes))
        return layout, [backend.encode(w, layout) for w in matrices]

    def count_wrong(self, product: np.ndarray, first_token: int = 0, shift: int = 0) -> int:
        """Among the sums of the tokens of `x` from `first_token` on with `matrix(shift)`. NaN is wrong."""
        columns, right = (shift + np.arange(self._use.shape[0])) % len(self._rows), 0
        for row in range(min(len(product), DISTINCT_TOKENS)):
            token = (first_token + row) % DISTINCT_TOKENS
            errors = np.abs(product[row::DISTINCT_TOKENS] - self._products[token, columns])
            right += int(np.count_nonzero(errors <= self._bounds[token, columns]))
        return product.size - right


class Int4Problem(Problem):
    """Its outliers are scales."""

    def _draw(self, random: np.random.Generator, shape: Shape, outliers: bool) -> np.ndarray:
        nibbles = random.integers(16, size=(shape[0], shape[1] // WORD, WORD), dtype=np.uint32)
        self._codes = (nibbles << 4 * np.arange(WORD, dtype=np.uint32)).sum(-1, np.uint32).view(np.int32)
        scales = SPREAD / 4 * random.uniform(0.5, 2, (shape[0], shape[1] // GROUP))
        if outliers:
            places = [0, *random.integers(scales.size, size=ODD_SCALES - 2), scales.size - 1]
            scales.flat[places] = 0.25 ** np.arange(ODD_SCALES)
        self._scales = scales.astype(jnp.bfloat16)
        return (nibbles.reshape(shape).astype(np.float32) - 8) * self._scales.repeat(GROUP, axis=1)

    def matrix(self, shift: int = 0) -> Quantized:
        ids = (shift + np.arange(self._use.shape[0])) % len(self._codes)
        return Quantized(self._codes[ids], self._scales[ids])


def multiply(xs: list[jax.Array], matrices: list[Packed]) -> list[jax.Array]:
    """As the layers do, with float32 results."""
    return [matrix.backend.matmul(x, matrix) for x, matrix in zip(xs, matrices, strict=True)]
