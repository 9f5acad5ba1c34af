"""The sampler against the plain formulas."""

import jax
import numpy as np
import pytest

from infire_jax import SamplingParams
from infire_jax.runner import sampler
from infire_jax.runner.inputs import CERTAINTY
from infire_jax.runner.sampler import SamplingBatch

pytestmark = pytest.mark.optimized

VOCAB, ROWS = 50, 4000
LOGITS = (2 * np.random.default_rng(0).standard_normal(VOCAB)).astype(np.float32)
sample = jax.jit(sampler.sample, static_argnames="on_cpu")


def shares(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Evenly spaced draws, so each token's share is its probability to within one row.

    The form for a GPU must draw the very same tokens.
    """
    settings = (
        (temperature, np.float32),
        (top_k, np.int32),
        (max(1, top_p * CERTAINTY), np.int32),
        (min_p, np.float32),
    )
    uniform = np.linspace(0, 1 - 2**-24, ROWS, dtype=np.float32)
    draws = SamplingBatch(*(np.full(ROWS, *setting) for setting in settings), uniform)
    tokens = sample(np.tile(logits, (ROWS, 1)), draws, on_cpu=True)
    np.testing.assert_array_equal(sample(np.tile(logits, (ROWS, 1)), draws, on_cpu=False), tokens)
    return np.bincount(tokens, minlength=VOCAB) / ROWS


def formula(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-LOGITS)
    p = np.exp((LOGITS[order].astype(np.float64) - LOGITS.max()) / temperature)
    p[top_k or VOCAB :] = 0
    p[(np.cumsum(p) - p) / p.sum() >= top_p] = 0
    p[p < min_p * p[0]] = 0
    return (p / p.sum())[np.argsort(order)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.3},
        {"temperature": 1e-30},
        {"temperature": 1e30, "top_k": 7},
        {"top_k": 1},
        {"top_k": 1000},
        {"top_p": 0.7},
        {"top_p": 1e-12},
        {"min_p": 0.2},
        {"min_p": 1.0},
        {"temperature": 2.0, "top_k": 20, "top_p": 0.9, "min_p": 0.15},
    ],
    ids=str,
)
def test_tokens_are_drawn_with_their_probabilities(settings):
    drawn, expected = shares(LOGITS, **settings), formula(**settings)
    np.testing.assert_allclose(drawn, expected, atol=2 / ROWS)
    assert not drawn[expected == 0].any()


def test_a_banned_token_is_never_drawn_even_at_either_end():
    logits = LOGITS.copy()
    logits[[0, 20, -1]] = -np.inf
    assert not shares(logits, temperature=1e30)[[0, 20, -1]].any()


def test_a_draw_by_blocks_is_the_inverse_of_the_cumulative_mass():
    """Small whole numbers, most of them 0, so that draws fall on the very edges of blocks."""
    mass = np.random.default_rng(0).integers(-5, 3, 3 * sampler.BLOCK + 7).clip(0).astype(np.int32)
    mass[sampler.BLOCK : 2 * sampler.BLOCK] = 0
    units = np.arange(mass.sum())
    drawn = jax.jit(sampler.draw)(np.tile(mass, (len(units), 1)), np.float32((units + 0.5) / len(units)))
    np.testing.assert_array_equal(drawn, np.repeat(np.arange(len(mass)), mass))


def test_greedy_takes_the_lowest_of_equal_tokens():
    assert shares(np.float32(np.arange(VOCAB) % 10 == 3), temperature=0)[3] == 1


def test_the_engines_noise_is_uniform(served_llm):
    params = SamplingParams(max_tokens=2000, ignore_eos=True, seed=1, temperature=1e6, logit_bias={})
    counts = (
        np.bincount(served_llm.generate("a", params).token_ids, minlength=320).reshape(16, 20).sum(axis=1)
    )
    assert ((counts - 125) ** 2 / 125).sum() < 37.7  # chi-squared with 15 degrees of freedom, at 0.999
