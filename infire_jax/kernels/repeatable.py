"""Arithmetic whose bits do not depend on how XLA compiles it.

XLA chooses the order of a sum, and which products to fuse into additions, anew for each shape. A token's
logits must not depend on the size of its batch, so the layers leave it no such choice.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from unweight.cpu.library import load


def settled(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`x` less its last bit. It must be rounded first, so it cannot be fused with what follows."""
    return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=22)


def scaled(x: Float[Array, "*shape"], gain: float) -> Float[Array, "*shape"]:
    return x if gain == 1 else settled(x * gain)


@jax.custom_jvp
def total(x: Float[Array, "*batch n"]) -> Float[Array, "*batch 1"]:
    return _in_order("infire_total", x, lambda x: x.sum(-1, keepdims=True))


@total.defjvp
def _total_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return total(*primals), tangents[0].sum(-1, keepdims=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def inverse_rms(x: Float[Array, "*batch n"], epsilon: float) -> Float[Array, "*batch 1"]:
    def plain(x: Array) -> Array:
        return jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon)

    return _in_order("infire_inverse_rms", x, plain, epsilon=np.float32(epsilon))


@inverse_rms.defjvp
def _inverse_rms_jvp(epsilon: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = inverse_rms(*primals, epsilon)
    return inverse, -(inverse**3) * (primals[0] * tangents[0]).mean(-1, keepdims=True)


def computed_once(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """On the CPU, XLA computes a value again inside each of its users, even across a barrier."""
    if unsupported():
        return x
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    keep = jax.ffi.ffi_call("infire_keep", result, vmap_method="expand_dims", input_output_aliases={0: 0})
    return jax.lax.platform_dependent(x, cpu=keep, default=lambda x: x)


def _in_order(handler: str, x: Array, plain: Callable[[Array], Array], **attributes: np.float32) -> Array:
    # Only the CPU kernels promise the same bits, so elsewhere the order is left to XLA.
    if unsupported() or x.dtype != jnp.float32:
        return plain(x)
    result = jax.ShapeDtypeStruct((*x.shape[:-1], 1), x.dtype)
    call = jax.ffi.ffi_call(handler, result, vmap_method="expand_dims")
    return jax.lax.platform_dependent(x, cpu=lambda x: call(x, **attributes), default=plain)


@functools.cache
def unsupported() -> str | None:
    """Load the library, or say why that is not possible."""
    loaded = load("infire_jax.kernels._kernels", ("infire_total", "infire_inverse_rms", "infire_keep"))
    return loaded if isinstance(loaded, str) else None
