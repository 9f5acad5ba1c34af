"""Attention with no cache, where it has sinks or borrows another layer's keys and values."""

import jax
import numpy as np
import pytest

from infire_jax.layers.attention.uncached import Uncached
from tests.infire_jax.kernels.attention.test_kernels import softmax_attention

PLACES = Uncached(np.int32([[1, 1, 1, 1], [1, 1, 2, 2]]), np.int32([[0, 1, 2, 3], [0, 1, 0, 1]]))


def test_a_second_layer_attends_to_the_keys_of_the_first_and_each_has_its_sinks():
    random = np.random.default_rng(0)
    queries, sinks = random.standard_normal((2, 8, 6, 16), np.float32), random.normal(1, 2, (2, 6))
    k, v = random.standard_normal((2, 8, 2, 16), np.float32)

    @jax.jit
    def two_layers(places):
        first, places = places.attend(queries[0], k, v, 0.25, 2, sinks[0])
        return first, places.attend_borrowed(queries[1], k.dtype, 0.25, 2, sinks[1])[0]

    for out, q, own in zip(two_layers(PLACES), queries, sinks, strict=True):
        for token, position in enumerate(PLACES.positions.ravel()):
            seen = slice(token - min(position, 2), token + 1)
            expected, _ = softmax_attention(q[token], k[seen], v[seen], 0.25, own)
            np.testing.assert_allclose(np.asarray(out)[token], expected, atol=1e-5)


def test_there_is_nothing_to_borrow_before_a_layer_has_attended():
    with pytest.raises(ValueError, match="that its source returned"):
        PLACES.attend_borrowed(np.zeros((8, 6, 16), np.float32), np.dtype(np.float32), 0.25)
