"""The sums along rows, against float64."""

import jax
import numpy as np
import pytest

from infire_jax.kernels.repeatable import inverse_rms, total

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize("size", [1, 7, 8, 579])
def test_a_sum_is_the_nearest_float32_in_any_batch(size):
    x = np.random.default_rng(size).lognormal(0, 4, (3, 5, size)).astype(np.float32)
    wide, both = x.astype(np.float64), jax.jit(lambda x: (total(x), inverse_rms(x, 0.25)))
    exact = wide.sum(-1, keepdims=True), ((wide**2).mean(-1, keepdims=True) + 0.25) ** -0.5
    for found, alone, mapped, expected in zip(both(x), both(x[1, 2]), jax.vmap(both)(x), exact, strict=True):
        np.testing.assert_array_equal(found, expected.astype(np.float32))
        np.testing.assert_array_equal(mapped, found)
        assert alone == found[1, 2]


def test_the_gradient_is_that_of_the_formula():
    x = np.random.default_rng(0).normal(size=(2, 9)).astype(np.float32)
    found = jax.grad(lambda x: (inverse_rms(x, 0.25) * total(x)).sum())(x)
    expected = jax.grad(lambda x: (((x * x).mean(-1) + 0.25) ** -0.5 * x.sum(-1)).sum())(x)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
