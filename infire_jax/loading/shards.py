"""Reads the parts of a parameter that some devices hold, onto the host."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from infire_jax.checkpoint import TensorSource, aligned_empty
from infire_jax.layers.stored import Stored, StoredStack, Together
from infire_jax.loading.inventory import dtype_of
from unweight.cpu import cores
from unweight.formats import Part

STRIP = 64  # columns copied at a time from a transposed matrix, so that its rows stay in the cache


def read_shards(stored: Stored, shards: Sequence[int], tensors: TensorSource) -> list[Any]:
    """The given shards of a parameter, each a matrix of its format or a vector."""
    parts = [read_part(stored, part, shards, tensors) for part in stored.format.parts]
    return [stored.format.assemble(*each) for each in zip(*parts, strict=True)]


def read_part(stored: Stored, part: Part, shards: Sequence[int], tensors: TensorSource) -> list[np.ndarray]:
    """The given shards of one part of a parameter, from only the rows that they hold."""
    height, *width = stored.local_shape
    shape = (height, *(part.shape_for(height, each)[1] for each in width))
    arrays = [aligned_empty(shape, dtype_for(stored, part, tensors)) for _ in shards]
    columns = stored.columns if stored.columns is not None and stored.columns.ways > 1 else None
    offset = 0
    for name, axis in zip([name + part.suffix for name in stored.names], stored.rows, strict=True):
        span, block = None, None
        for shard, array in zip(shards, arrays, strict=True):
            rows, out = part.rows_for(axis.indices(shard)), array[offset : offset + axis.local]
            needed = slice(int(rows.min()), int(rows.max()) + 1)
            if columns is None and (np.diff(rows) == 1).all() and out.dtype == tensors.infos[name].dtype:
                tensors.read(name, needed, out)
                continue
            if block is None or span != needed:
                span, block = needed, tensors.read(name, needed)
            cut = block if columns is None else block.take(part.columns_for(columns.indices(shard)), axis=1)
            out[...] = cut.take(rows - needed.start, axis=0)
        offset += axis.local
    return arrays


def read_members(stored: StoredStack, shards: Sequence[int], tensors: TensorSource) -> list[list[Any]]:
    """Each shard's members. One is read once, however many shards hold a part of it."""
    held = {shard: stored.members.indices(shard).tolist() for shard in shards}
    dtypes = {part: dtype_for(stored, part, tensors) for part in stored.format.parts}

    def parts_of(member: int) -> dict[int, Any]:
        whole = {part: read_member(stored, part, member, tensors) for part in dtypes}
        return {
            shard: stored.format.assemble(*(cut(stored, it, whole[it], shard, dtypes[it]) for it in dtypes))
            for shard in shards
            if member in held[shard]
        }

    members = sorted({member for each in held.values() for member in each})
    with ThreadPoolExecutor(min(cores(), 8), "infire-read") as readers:
        parts = dict(zip(members, readers.map(parts_of, members), strict=True))
    return [[parts[member][shard] for member in held[shard]] for shard in shards]


def dtype_for(stored: Stored | StoredStack, part: Part, tensors: TensorSource) -> np.dtype:
    return dtype_of(stored, tensors) if part.dtype is None else part.dtype


def read_member(stored: StoredStack, part: Part, member: int, tensors: TensorSource) -> list[np.ndarray]:
    """One part of a whole member, as a matrix for each axis of rows."""
    if not isinstance(source := stored.source, Together):
        return [tensors.read(f"{layer.format(member)}.weight{part.suffix}") for layer in source.layers]
    size, ends = source.shape[0] // stored.members.size, np.cumsum([axis.size for axis in stored.rows])
    matrix = tensors.read(source.name, slice(member * size, (member + 1) * size))
    matrix = matrix.reshape(-1, source.shape[-1])[source.skip :]
    return np.split(matrix[: stored.columns.size].T if source.transposed else matrix, ends)[:-1]


def cut(
    stored: StoredStack, part: Part, matrices: Sequence[np.ndarray], shard: int, dtype: np.dtype
) -> np.ndarray:
    """One shard of one part of a member."""
    columns = part.columns_for(stored.columns.indices(shard))
    out, offset = aligned_empty((stored.local_shape[0], len(columns)), dtype), 0
    for axis, matrix in zip(stored.rows, matrices, strict=True):
        piece = matrix[as_slice(part.rows_for(axis.indices(shard)))][:, as_slice(columns)]
        strip = len(columns) if piece.strides[1] == piece.itemsize else STRIP
        for start in range(0, len(columns), strip):
            out[offset : offset + axis.local, start : start + strip] = piece[:, start : start + strip]
        offset += axis.local
    return out


def as_slice(indices: np.ndarray) -> slice | np.ndarray:
    """The indices as a slice if they are adjacent, since a slice copies nothing."""
    return slice(indices[0], indices[-1] + 1) if (np.diff(indices) == 1).all() else indices
