"""The searches that stand in for sorting, against a sort."""

import jax
import numpy as np
import pytest

from infire_jax.runner import selection


@pytest.mark.parametrize("search", [selection.search_by_bits, selection.search_by_digits])
def test_a_search_finds_the_key_at_which_the_sorted_values_reach_the_target(search):
    random, most = np.random.default_rng(0), 2**31 - 1
    keys = (random.integers(2**31, size=(64, 100)) >> random.integers(31, size=(64, 1))).astype(np.int32)
    keys[:8, :50], values = most, random.integers(4, size=keys.shape, dtype=np.int32)
    target = random.integers(1, 180, 64, dtype=np.int32)
    expected = []
    for row, counted, wanted in zip(keys, values, target, strict=True):
        order = np.argsort(row)
        expected.append([*row[order], most][np.searchsorted(np.cumsum(counted[order]), wanted)])
    assert (values.sum(-1) < target).any()
    assert jax.jit(search)(keys, values, target).tolist() == expected


@pytest.mark.parametrize("size", [20, 513, 9001])
def test_the_largest_values_come_in_order_and_the_lowest_place_wins_a_tie(size):
    random = np.random.default_rng(size)
    values = random.standard_normal((6, size)).astype(np.float32)
    values[1] = np.floor(values[1])
    values[2] = -np.abs(values[2])
    values[3, :-3] = -np.inf
    values[4] = np.arange(size)  # all in the last blocks
    values[5] = 1
    top, places = jax.jit(selection.largest, static_argnums=1)(values, 20)
    expected = np.argsort(-values, kind="stable")[:, :20]
    np.testing.assert_array_equal(places, expected)
    np.testing.assert_array_equal(top, np.take_along_axis(values, expected, -1))
