"""Matrices for the tests of `unweight`."""

import jax.numpy as jnp
import numpy as np

BF16 = np.dtype(jnp.bfloat16)


def bits(array):
    array = np.asarray(array)
    return array.view(f"uint{8 * array.itemsize}")


def realistic(random, shape):
    return (0.05 * random.standard_normal(shape, np.float32)).astype(BF16)


def outliers(random, shape):
    w = realistic(random, shape)
    chosen = random.random(shape) < 0.001
    chosen[-1, -1] = chosen[0, 0] = True
    w[chosen] = (random.choice([-1, 1], chosen.sum()) * 2.0 ** random.integers(-40, 8, chosen.sum())).astype(
        BF16
    )
    return w


def dead_rows(random, shape):
    """As in embeddings, where tokens that were never trained keep tiny values."""
    w = realistic(random, shape)
    w[-2:] = (1e-21 * random.standard_normal(w[-2:].shape)).astype(BF16)
    return w


DISTRIBUTIONS = {
    "realistic": realistic,
    "outliers": outliers,
    "dead rows": dead_rows,
    "zeros": lambda random, shape: np.zeros(shape, BF16),
    "pruned": lambda random, shape: np.where(
        random.random(shape) < 0.5, BF16.type(0), realistic(random, shape)
    ),
    "noise": lambda random, shape: random.integers(0, 1 << 16, shape, np.uint16).view(BF16),
}


def every_pattern(rows):
    """All 65,536 patterns, below `rows` realistic rows."""
    patterns = np.arange(1 << 16, dtype=np.uint16).view(BF16).reshape(64, 1024)
    return np.concatenate([realistic(np.random.default_rng(0), (rows, 1024)), patterns])
