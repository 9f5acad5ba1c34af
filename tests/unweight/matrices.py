"""Matrices for the tests of `unweight`."""

import jax.numpy as jnp
import numpy as np

from unweight import Quantized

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


def quantized(random, shape):
    """Any codes, with scales as trained weights have them, but for a few from many octaves, and a zero."""
    scales = 0.01 * random.uniform(0.5, 2, (shape[0], shape[1] // 32))
    odd = random.integers(scales.size, size=min(scales.size // 64, 24))
    scales.flat[odd] = (-0.25) ** np.arange(len(odd))
    scales[-1, -1] = 0
    return Quantized(
        random.integers(-(2**31), 2**31, (shape[0], shape[1] // 8), np.int32), scales.astype(BF16)
    )


def weights_of(member):
    if not isinstance(member, Quantized):
        return member
    pairs = member.codes.astype("<i4").view(np.uint8)
    levels = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(member.shape).astype(np.float32) - 8
    return (levels * member.scales.astype(np.float32).repeat(32, axis=1)).astype(BF16)
