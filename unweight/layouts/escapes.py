"""The GPU layouts' list of escapes: the positions of 32-bit pairs, ascending, each with the bits to flip.

A matrix's `escapes` [capacity + 1, 2] are the list. The rest of it, and always the last entry, is `END`. Its
`starts` [strips, units] say how many entries come before each of the equal units that a kernel rebuilds.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, UInt32

from unweight.packed import Arrays

END = 2**31 - 1  # a position after every pair


class Listed(NamedTuple):
    entries: Int[Array, "capacity+1 2"]
    seen: Int[Array, ""]


def empty(capacity: int) -> Listed:
    return Listed(jnp.broadcast_to(jnp.array([END, 0], jnp.int32), (capacity + 1, 2)), jnp.int32(0))


def append(
    listed: Listed, flips: UInt32[Array, "*pairs"], position: Int[Array, ""] | int, unit: int
) -> tuple[Listed, Int[Array, " units"]]:
    """The list with the escapes of the pairs from `position` on, and the start of every `unit` of them."""
    capacity, count = len(listed.entries) - 1, listed.seen
    flips = jax.lax.bitcast_convert_type(flips, jnp.int32).reshape(-1)
    seen = jnp.cumsum(flips != 0, dtype=jnp.int32)
    order = jnp.arange(min(capacity, flips.size), dtype=jnp.int32)
    found = jnp.searchsorted(seen, order + 1)
    entries = jnp.stack([position + found, flips[found]], axis=1)
    slots = jnp.where((order < seen[-1]) & (count + order < capacity), count + order, END)
    starts = jnp.minimum(count + (seen - (flips != 0))[::unit], capacity)
    return Listed(listed.entries.at[slots].set(entries, mode="drop"), count + seen[-1]), starts


def patch(pairs: UInt32[Array, "strips *rest"], arrays: Arrays, first: Int[Array, ""] | int) -> Array:
    """The pairs of the strips from `first` on, with their escapes."""
    flat = pairs.reshape(-1)
    # The strips' escapes are a run of the list. This slice holds them, among others that are dropped.
    size = min(len(arrays["escapes"]) - 1, flat.size)
    positions, flips = jax.lax.dynamic_slice_in_dim(arrays["escapes"], arrays["starts"][first, 0], size).T
    positions = positions - first * (flat.size // len(pairs))
    positions = jnp.where(positions < 0, END, positions)
    flat = flat.at[positions].set(flat[positions] ^ flips.astype(jnp.uint32), mode="drop")
    return flat.reshape(pairs.shape)
