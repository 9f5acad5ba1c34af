"""A synthetic matmul of any size whose answer costs little: its rows and its tokens repeat."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infire_jax.kernels.workload import MatmulShape
from unweight import Packed
from unweight.backend import Backend
from unweight.packed import Arrays, Layout

# Primes, so that a kernel which takes the wrong strip or batch does not meet the same numbers there.
DISTINCT_ROWS, DISTINCT_TOKENS = 251, 67
# Of the sum of the terms' magnitudes. Tensor cores truncate, so their float32 sums drift by up to a third
# of this over 14,336 columns. One wrong weight among those moves a sum by about four times this.
TOLERANCE = 2.0**-15


class Problem:
    """Random operands for an op, and their products in float64. `outliers` is as in `WeightFormat.sample`."""

    def __init__(self, matmul: MatmulShape, outliers: bool) -> None:
        random, shape, dtype = np.random.default_rng(0), matmul.shape, matmul.dtype
        self._matmul = matmul
        group = matmul.format.row_group
        distinct = (
            (min(shape[0], DISTINCT_ROWS) if group == 1 else group * (DISTINCT_ROWS // group + 2)),
            shape[1],
        )
        self._matrix, self._rows = matmul.format.sample(random, distinct, dtype, outliers)
        x = random.standard_normal((DISTINCT_TOKENS, shape[1]), np.float32)
        self._x = x.astype(dtype) if dtype == jnp.bfloat16 else x
        x, rows = self._x.astype(np.float64), self._rows.astype(np.float64)
        self._products, self._bounds = x @ rows.T, TOLERANCE * (np.abs(x) @ np.abs(rows).T)

    def x(self, tokens: int) -> np.ndarray:
        return self._x.take(np.arange(tokens), axis=0, mode="wrap")

    def rows(self, ids: np.ndarray) -> np.ndarray:
        return self._rows[self._ids(0)[ids]]

    def matrix(self, shift: int = 0) -> Any:
        """The matrix in its format. Each `shift` gives another: the same rows, from that one on."""
        return jax.tree.map(lambda part: part[self._ids(shift)], self._matrix)

    def _ids(self, shift: int) -> np.ndarray:
        """The distinct row that each row repeats. Rows that share scales stay together, in another order."""
        group = self._matmul.format.row_group
        groups, places = np.divmod(np.arange(self._matmul.shape[0]), group)
        return (shift + groups) * group % len(self._rows) + (shift + groups + places) % group

    def encode(self, backend: Backend, device: jax.Device, copies: int = 1) -> list[Packed]:
        layout, encoded = self.encode_alike([jax.device_put(self.matrix(), device)] * copies, backend, device)
        return [Packed(arrays, self._matmul.shape, self._matmul.dtype, layout, backend) for arrays in encoded]

    def encode_alike(
        self, matrices: Sequence[Any], backend: Backend, device: jax.Device
    ) -> tuple[Layout, list[Arrays]]:
        """One layout with room for the escapes of all the matrices, and the arrays of each in it."""
        matrices, matmul, layout = jax.device_put(matrices, device), self._matmul, self._matmul.layout
        if layout.compressed:
            escapes = max(int(matmul.format.count_escapes(w, backend)) for w in matrices)
            layout = layout.with_room(matmul.shape, escapes)
        return layout, [backend.encode(w, layout) for w in matrices]

    def count_wrong(
        self, product: np.ndarray, first_token: int = 0, shift: int = 0, rounding: float = 0
    ) -> int:
        """The number of wrong sums, NaNs too, of the tokens from `first_token` on with `matrix(shift)`.

        A sum that was rounded may be off by a further share of `rounding`.
        """
        columns, right = self._ids(shift), 0
        for row in range(min(len(product), DISTINCT_TOKENS)):
            token = (first_token + row) % DISTINCT_TOKENS
            exact, bounds = self._products[token, columns], self._bounds[token, columns]
            errors = np.abs(product[row::DISTINCT_TOKENS] - exact)
            right += int(np.count_nonzero(errors <= bounds + rounding * (np.abs(exact) + bounds)))
        return product.size - right


def multiply(xs: list[jax.Array], matrices: list[Packed]) -> list[jax.Array]:
    """Each `x` times its matrix, in float32 as the layers have it."""
    return [matrix.backend.matmul(x, matrix) for x, matrix in zip(xs, matrices, strict=True)]
