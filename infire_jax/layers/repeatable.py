"""Arithmetic whose bits do not depend on how XLA compiles it.

XLA chooses the order of a sum, and which products to fuse into additions, anew for each shape. A token's
logits must not depend on the size of its batch, so the layers leave it no such choice.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def settled(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`x` less its last bit. It must be rounded first, so it cannot be fused with what follows."""
    return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=22)


def scaled(x: Float[Array, "*shape"], gain: float) -> Float[Array, "*shape"]:
    return x if gain == 1 else settled(x * gain)


@jax.custom_jvp
def total(x: Float[Array, "*batch n"]) -> Float[Array, "*batch 1"]:
    """The sum of values that are not negative. Only the CPU promises the same bits, so only it pays."""
    return jax.lax.platform_dependent(x, cpu=_total_in_integers, default=lambda x: x.sum(-1, keepdims=True))


@total.defjvp
def _total_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Digits have no derivative, but the sum that they stand for does."""
    return total(*primals), tangents[0].sum(-1, keepdims=True)


def _total_in_integers(x: Float[Array, "*batch n"]) -> Float[Array, "*batch 1"]:
    """Integers add up alike in any order. Each value is written in digits so small that no sum overflows."""
    headroom = x.shape[-1].bit_length()
    bits = 31 - headroom
    peak = jnp.maximum(x.max(-1, keepdims=True), 2.0**-64)
    rest, result = settled(x / peak), jnp.zeros_like(peak)
    for place in range(1, -(-(headroom + 22) // bits) + 1):
        digit = jnp.floor(rest * 2.0**bits)
        rest = rest * 2.0**bits - digit  # exact, like every product with a power of two
        result += digit.astype(jnp.int32).sum(-1, keepdims=True).astype(x.dtype) * 2.0 ** (-bits * place)
    return settled(result * peak)
