"""A synthetic matmul of any size whose answer costs little: its rows and its tokens repeat."""

import jax
import jax.numpy as jnp
import numpy as np

from infire_jax.engine.usage import Use
from unweight import Packed
from unweight.backend import Backend
from unweight.packed import CodedLayout

# Primes, so that a kernel which takes the wrong strip or batch does not meet the same numbers there.
DISTINCT_ROWS, DISTINCT_TOKENS = 251, 67
SPREAD = 0.02  # of trained weights. A normal distribution also escapes about as often as they do.
WEIGHTS_PER_OUTLIER = 4096
# Of the sum of the terms' magnitudes. Tensor cores truncate, so their float32 sums drift by up to a third
# of this over 14,336 columns. One wrong weight among those moves a sum by about four times this.
TOLERANCE = 2.0**-15


class Problem:
    """`outliers` adds weights far above and below the rest, which every coded layout has to escape."""

    def __init__(self, use: Use, outliers: bool) -> None:
        random, shape, dtype = np.random.default_rng(0), use.shape, use.dtype
        self._use = use
        rows = SPREAD * random.standard_normal((min(shape[0], DISTINCT_ROWS), shape[1]), np.float32)
        if outliers:
            places = [0, *random.integers(rows.size, size=rows.size // WEIGHTS_PER_OUTLIER), rows.size - 1]
            rows.flat[places] = SPREAD * np.resize([2.0**9, 2.0**-30, -(2.0**9)], len(places))
        self._rows = rows.astype(dtype)
        x = random.standard_normal((DISTINCT_TOKENS, shape[1]), np.float32)
        self._x = x.astype(dtype) if dtype == jnp.bfloat16 else x
        x, rows = self._x.astype(np.float64), self._rows.astype(np.float64)
        self._products, self._bounds = x @ rows.T, TOLERANCE * (np.abs(x) @ np.abs(rows).T)

    def x(self, tokens: int) -> np.ndarray:
        return self._x.take(np.arange(tokens), axis=0, mode="wrap")

    def rows(self, ids: np.ndarray) -> np.ndarray:
        return self._rows[ids % len(self._rows)]

    def encode(self, backend: Backend, device: jax.Device, copies: int = 1) -> list[Packed]:
        """The matrix in the layout of its use, even where that would not pay."""
        w, layout = jax.device_put(self.rows(np.arange(self._use.shape[0])), device), self._use.layout
        if isinstance(layout, CodedLayout):
            layout = type(layout)(max(layout.capacity, int(backend.count_escapes(w))))
        return [
            Packed(backend.encode(w, layout), self._use.shape, w.dtype, layout, backend)
            for _ in range(copies)
        ]

    def count_wrong(self, product: np.ndarray) -> int:
        """Among the sums of `x(len(product))` with the matrix. NaN is wrong."""
        columns = np.arange(self._use.shape[0]) % len(self._rows)
        right = sum(
            np.count_nonzero(np.abs(product[token::DISTINCT_TOKENS] - expected[columns]) <= bound[columns])
            for token, expected, bound in zip(range(len(product)), self._products, self._bounds, strict=False)
        )
        return product.size - int(right)


def multiply(xs: list[jax.Array], matrices: list[Packed]) -> list[jax.Array]:
    """As the layers do, with float32 results."""
    return [matrix.backend.matmul(x, matrix) for x, matrix in zip(xs, matrices, strict=True)]
