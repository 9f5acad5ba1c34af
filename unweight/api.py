"""The operations on resident matrices. Each checks its arguments and calls the back end."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from unweight.backend import Backend
from unweight.choice import backend_for
from unweight.derivatives import product
from unweight.formats import CODED, DENSE, WeightFormat
from unweight.formats.base import DTYPES
from unweight.layouts.plain import as_bits, as_floats
from unweight.packed import Packed, Shape


def encode(w: ArrayLike, *, compress: bool = True, backend: Backend | None = None) -> Packed:
    """Bring a matrix [out, in] into its resident form, on the device that holds it.

    A bfloat16 matrix takes about 12 bits a weight. One that would not shrink stays dense, as do float16
    and float32 ones: see `Packed.compressed`. The size depends on the values, so this cannot be jitted.
    """
    w = as_matrix(w)
    return encode_as(w, plan(w, compress=compress, backend=backend))


def plan(w: ArrayLike, *, compress: bool = True, backend: Backend | None = None) -> Packed:
    """What `encode` would return, with `jax.ShapeDtypeStruct`s in place of the arrays."""
    w = as_matrix(w)
    backend = backend or backend_for(next(iter(w.devices())))
    shape, format = (w.shape[0], w.shape[1]), CODED if compress else DENSE
    planned = abstract(shape, w.dtype, backend, 0, format)
    if not planned.compressed:
        return planned
    return abstract(shape, w.dtype, backend, int(format.count_escapes(w, backend)), format)


def abstract(
    shape: Shape, dtype: DTypeLike, backend: Backend, escapes: int = 0, format: WeightFormat = CODED
) -> Packed:
    """A resident matrix with no data, and with room for so many escapes."""
    dtype = np.dtype(dtype if format.dtype is None else format.dtype)
    layout = format.layout(shape, dtype, backend, escapes)
    return Packed(layout.abstract(shape, dtype), shape, dtype, layout, backend)


def encode_as(w: Any, planned: Packed) -> Packed:
    """Fill a plan that has room for `w`'s escapes. Shards that share a plan have equal arrays."""
    return dataclasses.replace(planned, arrays=planned.backend.encode(w, planned.layout))


@jax.jit
def decode(packed: Packed) -> Shaped[Array, "out in"]:
    """The bits that were encoded."""
    return packed.layout.unpack(packed)


@jax.jit
def lookup(packed: Packed, ids: Int[ArrayLike, "*ids"]) -> Shaped[Array, "*ids in"]:
    """The rows `w[ids]`, without expanding `w`. An id that is negative or too large gives a row of NaN."""
    ids = jnp.asarray(ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"ids must be integers, not {ids.dtype}")
    if ids.size == 0 or 0 in packed.shape:
        return jnp.full((*ids.shape, packed.shape[1]), jnp.nan, packed.dtype)
    flat = ids.reshape(-1).astype(jnp.int32)
    exists = (flat >= 0) & (flat < packed.shape[0])
    rows = as_bits(packed.backend.lookup(packed, jnp.where(exists, flat, 0)))
    rows = jnp.where(exists[:, None], rows, np.array(np.nan, packed.dtype).view(rows.dtype))
    return as_floats(rows.reshape(*ids.shape, -1), packed.dtype)


@functools.partial(jax.jit, static_argnames="out_dtype")
def matmul(
    x: Float[ArrayLike, "*batch in"], packed: Packed, out_dtype: DTypeLike | None = None
) -> Float[Array, "*batch out"]:
    """`x @ w.T`, without expanding `w`.

    Neither operand is rounded, and the sums are float32. The result has the dtype that `x @ w.T` would
    have, unless `out_dtype` says otherwise. It can be differentiated with respect to `x`; `w` is a constant.
    """
    rows, columns = packed.shape
    given = jnp.asarray(x)
    x = as_operand(given, packed.shape, packed.dtype)
    out_dtype = out_dtype or jnp.promote_types(given.dtype, packed.dtype)
    if x.size == 0 or rows == 0:
        return jnp.zeros((*x.shape[:-1], rows), out_dtype)
    return product(x.reshape(-1, columns), packed, None).reshape(*x.shape[:-1], rows).astype(out_dtype)


def as_operand(x: ArrayLike, shape: Shape, dtype: np.dtype) -> Array:
    """`x` as the back ends take it: bfloat16 if both it and the matrix are, and else float32."""
    x = jnp.asarray(x)
    if x.ndim == 0 or x.shape[-1] != shape[1]:
        raise ValueError(f"x has the shape {x.shape}, but the matrix {shape} needs a last axis of {shape[1]}")
    if x.dtype not in DTYPES:
        raise TypeError(f"x must be bfloat16, float16 or float32, not {x.dtype}")
    return x if x.dtype == dtype == jnp.bfloat16 else x.astype(jnp.float32)


def as_matrix(w: ArrayLike) -> Array:
    if isinstance(w, jax.core.Tracer):
        raise TypeError("a matrix cannot be encoded under jit, since its size depends on its values")
    # Checked before the conversion, which would round float64 without a word.
    if not isinstance(w, jax.Array | np.ndarray) or w.dtype not in DTYPES:
        raise TypeError(
            f"expected an array of bfloat16, float16 or float32, not {getattr(w, 'dtype', type(w))}"
        )
    if w.ndim != 2:
        raise ValueError(f"expected a matrix [out, in], not the shape {w.shape}")
    return w if isinstance(w, jax.Array) else jax.device_put(w)
