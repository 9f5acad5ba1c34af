"""Reads the parts of a parameter that some devices hold, onto the host."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from infire_jax.checkpoint import TensorSource, aligned_empty
from infire_jax.layers.stored import (
    CODES,
    CODES_A_WORD,
    INT4_GROUP,
    SCALES,
    Apart,
    Stored,
    StoredStack,
    Together,
)
from infire_jax.loading.inventory import dtype_of
from unweight.cpu import cores
from unweight.stacks import Member, Quantized

STRIP = 64  # columns copied at a time from a transposed matrix, so that its rows stay in the cache


def read_shards(stored: Stored, shards: Sequence[int], tensors: TensorSource) -> list[np.ndarray]:
    """The given shards of a parameter, from only the rows that they hold."""
    parts = [aligned_empty(stored.local_shape, dtype_of(stored, tensors)) for _ in shards]
    columns = stored.columns if stored.columns is not None and stored.columns.ways > 1 else None
    offset = 0
    for name, axis in zip(stored.names, stored.rows, strict=True):
        span, block = None, None
        for shard, part in zip(shards, parts, strict=True):
            rows, out = axis.indices(shard), part[offset : offset + axis.local]
            needed = slice(int(rows.min()), int(rows.max()) + 1)
            if columns is None and (np.diff(rows) == 1).all() and out.dtype == tensors.infos[name].dtype:
                tensors.read(name, needed, out)
                continue
            if block is None or span != needed:
                span, block = needed, tensors.read(name, needed)
            cut = block if columns is None else block.take(columns.indices(shard), axis=1)
            out[...] = cut.take(rows - needed.start, axis=0)
        offset += axis.local
    return parts


def read_members(stored: StoredStack, shards: Sequence[int], tensors: TensorSource) -> list[list[Member]]:
    """Each shard's members. One is read once, however many shards hold a part of it."""
    held = {shard: stored.members.indices(shard).tolist() for shard in shards}
    dtype, source = dtype_of(stored, tensors), stored.source

    def parts_of(member: int) -> dict[int, Member]:
        holders = [shard for shard in shards if member in held[shard]]
        if isinstance(source, Together):
            whole = slab(stored, source, member, tensors)
            return {shard: cut(stored, whole, shard, dtype) for shard in holders}
        if not source.int4:
            whole = apart(source, member, ".weight", tensors)
            return {shard: cut(stored, whole, shard, dtype) for shard in holders}
        codes, scales = (apart(source, member, suffix, tensors) for suffix in (CODES, SCALES))
        return {
            shard: Quantized(
                cut(stored, codes, shard, np.dtype(np.int32), CODES_A_WORD),
                cut(stored, scales, shard, dtype, INT4_GROUP),
            )
            for shard in holders
        }

    members = sorted({member for each in held.values() for member in each})
    with ThreadPoolExecutor(min(cores(), 8), "infire-read") as readers:
        parts = dict(zip(members, readers.map(parts_of, members), strict=True))
    return [[parts[member][shard] for member in held[shard]] for shard in shards]


def apart(source: Apart, member: int, suffix: str, tensors: TensorSource) -> list[np.ndarray]:
    return [tensors.read(layer.format(member) + suffix) for layer in source.layers]


def slab(stored: StoredStack, source: Together, member: int, tensors: TensorSource) -> list[np.ndarray]:
    """A member's matrix for each axis of rows."""
    size, ends = source.shape[0] // stored.members.size, np.cumsum([axis.size for axis in stored.rows])
    matrix = tensors.read(source.name, slice(member * size, (member + 1) * size))
    matrix = matrix.reshape(-1, source.shape[-1])[source.skip :]
    return np.split(matrix[: stored.columns.size].T if source.transposed else matrix, ends)[:-1]


def cut(
    stored: StoredStack, matrices: Sequence[np.ndarray], shard: int, dtype: np.dtype, packing: int = 1
) -> np.ndarray:
    """One shard of a member, whose every element stands for `packing` columns."""
    columns = stored.columns.indices(shard)[::packing] // packing
    out, offset = aligned_empty((stored.local_shape[0], len(columns)), dtype), 0
    for axis, matrix in zip(stored.rows, matrices, strict=True):
        part = matrix[as_slice(axis.indices(shard))][:, as_slice(columns)]
        strip = len(columns) if part.strides[1] == part.itemsize else STRIP
        for start in range(0, len(columns), strip):
            out[offset : offset + axis.local, start : start + strip] = part[:, start : start + strip]
        offset += axis.local
    return out


def as_slice(indices: np.ndarray) -> slice | np.ndarray:
    """Where it can be, since a slice copies nothing."""
    return slice(indices[0], indices[-1] + 1) if (np.diff(indices) == 1).all() else indices
