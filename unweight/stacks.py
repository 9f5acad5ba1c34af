"""The operations on stacks of equal matrices, such as a layer's experts."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from unweight import api
from unweight.api import as_operand
from unweight.backend import Backend
from unweight.choice import backend_for
from unweight.derivatives import product
from unweight.formats import CODED, DENSE, INT4, WeightFormat
from unweight.formats.base import DTYPES
from unweight.layouts.plain import as_floats
from unweight.packed import Arrays, Shape, Stack
from unweight.quantized import GROUP, WORD, Quantized

Member: TypeAlias = np.ndarray | jax.Array | Quantized
Members: TypeAlias = Sequence[Member] | np.ndarray | jax.Array


def encode_stack(
    members: Members,
    *,
    compress: bool = True,
    backend: Backend | None = None,
    device: jax.Device | None = None,
) -> Stack:
    """Bring equal matrices [out, in], or equal `Quantized` ones, into one resident stack on `device`.

    They share a layout, so the one with the most escapes decides the size of all. This cannot be jitted.
    """
    if len(members) == 0:
        raise ValueError("a stack needs at least one member")
    device = device or jax.local_devices()[0]
    backend = backend or backend_for(device)
    format, shape, dtype = wanted = describe(members[0])
    for index, member in enumerate(members):
        if (found := describe(member)) != wanted:
            raise ValueError(f"member {index} is {_spell(*found)}, but the stack is of {_spell(*wanted)}")
    format = format.held_as(CODED if compress else DENSE)
    planned = abstract(len(members), shape, dtype, backend, 0, format)
    if planned.compressed:
        escapes = max(int(format.count_escapes(member, backend, device)) for member in members)
        planned = abstract(len(members), shape, dtype, backend, escapes, format)
    return encode_as(members, planned, device)


def abstract(
    count: int,
    shape: Shape,
    dtype: DTypeLike,
    backend: Backend,
    escapes: int = 0,
    format: WeightFormat = CODED,
) -> Stack:
    """A stack with no data, and with room for so many escapes in each member."""
    member = api.abstract(shape, dtype, backend, escapes, format)
    arrays = jax.tree.map(lambda each: jax.ShapeDtypeStruct((count, *each.shape), each.dtype), member.arrays)
    return Stack(arrays, count, shape, member.dtype, member.layout, backend)


def encode_as(members: Members, planned: Stack, device: jax.Device) -> Stack:
    """Fill a plan that has room for the members' escapes. The device holds one member besides the stack."""
    if len(members) != planned.count:
        raise ValueError(f"the stack has {planned.count} members, not {len(members)}")
    backend = planned.backend
    with jax.default_device(device):
        arrays = {
            name: jax.device_put(_allocate(backend, array.shape, _while_filling(array.dtype, device)), device)
            for name, array in planned.arrays.items()
        }
    for index, member in enumerate(members):
        encoded = backend.encode(jax.device_put(member, device), planned.layout)
        # Waiting keeps the members that are on their way from piling up on the device.
        arrays = jax.block_until_ready(_insert(arrays, encoded, index))
    for name, array in planned.arrays.items():
        if arrays[name].dtype != array.dtype:
            arrays[name] = as_floats(arrays[name], array.dtype)
    return dataclasses.replace(planned, arrays=arrays)


def _while_filling(dtype: np.dtype, device: jax.Device) -> np.dtype:
    """The dtype of an array while members are inserted.

    To update a bfloat16 array, XLA's CPU back end copies all of it, and rewrites its NaNs.
    """
    return np.dtype(np.uint16) if dtype == jnp.bfloat16 and device.platform == "cpu" else dtype


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _allocate(backend: Backend, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    return backend.allocate(shape, dtype)


@functools.partial(jax.jit, donate_argnums=0)
def _insert(arrays: Arrays, member: Arrays, index: int) -> Arrays:
    return {
        name: jax.lax.dynamic_update_index_in_dim(whole, member[name].view(whole.dtype), index, 0)
        for name, whole in arrays.items()
    }


def decode_member(stack: Stack, index: int) -> Shaped[Array, "out in"] | Quantized:
    """The bits that were encoded: a matrix, or the codes and scales of a quantized one."""
    if not 0 <= index < stack.count:
        raise IndexError(f"the stack has {stack.count} members, and so none with the index {index}")
    return _decode_member(stack, index)


@jax.jit
def _decode_member(stack: Stack, index: int) -> Array | Quantized:
    return stack.layout.unpack(stack.member(index))


@jax.jit
def grouped_matmul(
    x: Float[ArrayLike, "rows in"], stack: Stack, sizes: Int[ArrayLike, " count"]
) -> Float[Array, "rows out"]:
    """The first `sizes[0]` rows times member 0, transposed, the next `sizes[1]` times member 1, and so on.

    The result is float32, and zero in the rows that are left over. Only members that have rows are read.
    Sizes cannot be checked under jit: a negative one counts as 0, and the groups end where `x` does.
    Like `matmul`, it can be differentiated with respect to `x`.
    """
    x, sizes = as_operand(x, stack.shape, stack.dtype), jnp.asarray(sizes)
    if x.ndim != 2:
        raise ValueError(f"expected x [rows, in], not the shape {x.shape}")
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"sizes must be integers, not {sizes.dtype}")
    if sizes.shape != (stack.count,):
        raise ValueError(f"sizes has the shape {sizes.shape}, but the stack has {stack.count} members")
    if x.size == 0 or stack.shape[0] == 0:
        return jnp.zeros((len(x), stack.shape[0]), jnp.float32)
    ends = jnp.minimum(jnp.cumsum(jnp.clip(sizes.astype(jnp.int32), 0, len(x))), len(x))
    return product(x, stack, jnp.diff(ends, prepend=0))


def describe(member: Member) -> tuple[WeightFormat, Shape, np.dtype]:
    """A member's format, shape and dtype, once it is known to be sound."""
    if not isinstance(member, Quantized):
        if getattr(member, "dtype", None) not in DTYPES:
            found = getattr(member, "dtype", type(member))
            raise TypeError(f"expected `Quantized` or an array of bfloat16, float16 or float32, not {found}")
        if member.ndim != 2:
            raise ValueError(f"expected a matrix [out, in], not the shape {member.shape}")
        return DENSE, (member.shape[0], member.shape[1]), member.dtype
    codes, scales = member.codes, member.scales
    if codes.dtype != np.int32 or scales.dtype != jnp.bfloat16:
        raise TypeError(f"expected int32 codes and bfloat16 scales, not {codes.dtype} and {scales.dtype}")
    if scales.ndim != 2 or codes.shape != (scales.shape[0], scales.shape[1] * GROUP // WORD):
        raise ValueError(
            f"expected codes [out, in / {WORD}] and scales [out, in / {GROUP}],"
            f" not {codes.shape} and {scales.shape}"
        )
    return INT4, member.shape, scales.dtype


def _spell(format: WeightFormat, shape: Shape, dtype: np.dtype) -> str:
    return f"{dtype if format.dtype is None else format.name} {shape}"
