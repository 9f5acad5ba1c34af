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

from unweight.api import DTYPES, as_operand, decode
from unweight.backend import Backend
from unweight.choice import backend_for
from unweight.derivatives import product
from unweight.layouts.plain import as_floats
from unweight.packed import Arrays, Shape, Stack
from unweight.quantized import GROUP, WORD, Quantized, QuantizedLayout

__all__ = [
    "Member",
    "Quantized",
    "Stack",
    "abstract",
    "count_escapes",
    "decode_member",
    "encode_as",
    "encode_stack",
    "grouped_matmul",
]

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
    shape, dtype, quantized = describe(members[0])
    escapes = count_escapes(members, backend, device) if compress else None
    return encode_as(members, abstract(len(members), shape, dtype, backend, escapes, quantized), device)


def count_escapes(members: Members, backend: Backend, device: jax.Device) -> int | None:
    """The room for escapes that suits every member, or None if they cannot be compressed."""
    most = 0
    for member in members:
        shape, dtype, quantized = describe(member)
        if dtype != jnp.bfloat16 or not (backend.int4 if quantized else backend.coded).capacities(shape):
            return None
        if isinstance(member, Quantized):
            escapes = backend.count_scale_escapes(jax.device_put(member.scales, device))
        else:
            escapes = backend.count_escapes(jax.device_put(member, device))
        most = max(most, int(escapes))
    return most


def abstract(
    count: int, shape: Shape, dtype: DTypeLike, backend: Backend, escapes: int | None, quantized: bool = False
) -> Stack:
    """A stack with no data: dense where `escapes` is None, and else with room for that many in each member.

    The codes of a quantized stack stay packed either way: `escapes` is about its scales.
    """
    dtype = np.dtype(jnp.bfloat16 if quantized else dtype)
    if quantized and shape[1] % GROUP:
        raise ValueError(f"an INT4 matrix needs a multiple of {GROUP} columns, not the shape {shape}")
    layout = backend.member_layout(shape, dtype, escapes, quantized)
    arrays = {
        name: jax.ShapeDtypeStruct((count, *array.shape), array.dtype)
        for name, array in layout.abstract(shape, dtype).items()
    }
    return Stack(arrays, count, shape, dtype, layout, backend)


def encode_as(members: Members, planned: Stack, device: jax.Device) -> Stack:
    """Fill a plan that has room for the members' escapes. The device holds one member besides the stack."""
    if len(members) != planned.count:
        raise ValueError(f"the stack has {planned.count} members, not {len(members)}")
    backend, wanted = planned.backend, (planned.shape, planned.dtype, planned.quantized)
    with jax.default_device(device):
        arrays = {
            name: jax.device_put(_allocate(backend, array.shape, _while_filling(array.dtype, device)), device)
            for name, array in planned.arrays.items()
        }
    for index, member in enumerate(members):
        if (found := describe(member)) != wanted:
            raise ValueError(f"member {index} is {_spell(*found)}, but the stack is of {_spell(*wanted)}")
        encoded = backend.encode(jax.device_put(member, device), planned.layout)
        # Waiting keeps the members that are on their way from piling up on the device.
        arrays = jax.block_until_ready(_insert(arrays, encoded, index))
    for name, array in planned.arrays.items():
        if arrays[name].dtype != array.dtype:
            arrays[name] = as_floats(arrays[name], array.dtype)
    return dataclasses.replace(planned, arrays=arrays)


def _while_filling(dtype: np.dtype, device: jax.Device) -> np.dtype:
    """To update a bfloat16 array, XLA's CPU back end copies all of it, and rewrites its NaNs."""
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
    if isinstance(stack.layout, QuantizedLayout):
        return stack.layout.unpack_rows(stack.member(index), 0, stack.shape[0])
    return decode(stack.member(index))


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


def describe(member: Member) -> tuple[Shape, np.dtype, bool]:
    """A member's shape, its dtype and whether it is quantized, once it is known to be sound."""
    if not isinstance(member, Quantized):
        if getattr(member, "dtype", None) not in DTYPES:
            found = getattr(member, "dtype", type(member))
            raise TypeError(f"expected `Quantized` or an array of bfloat16, float16 or float32, not {found}")
        if member.ndim != 2:
            raise ValueError(f"expected a matrix [out, in], not the shape {member.shape}")
        return (member.shape[0], member.shape[1]), member.dtype, False
    codes, scales = member.codes, member.scales
    if codes.dtype != np.int32 or scales.dtype != jnp.bfloat16:
        raise TypeError(f"expected int32 codes and bfloat16 scales, not {codes.dtype} and {scales.dtype}")
    if scales.ndim != 2 or codes.shape != (scales.shape[0], scales.shape[1] * GROUP // WORD):
        raise ValueError(
            f"expected codes [out, in / {WORD}] and scales [out, in / {GROUP}],"
            f" not {codes.shape} and {scales.shape}"
        )
    return member.shape, scales.dtype, True


def _spell(shape: Shape, dtype: np.dtype, quantized: bool) -> str:
    return f"{'INT4' if quantized else dtype} {shape}"
