"""Turns a stage's declared parameters into arrays on its devices, or into their shapes alone."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from infire_jax.checkpoint import TensorSource
from infire_jax.layers.stored import Stored, StoredStack
from infire_jax.loading.inventory import declared, dtype_of, stored_bytes
from infire_jax.loading.shards import read_members, read_shards
from infire_jax.models import Decoder
from infire_sharding import MESH_AXES
from unweight import api, stacks
from unweight.backend import Backend

BY_SHARD = jax.P(MESH_AXES)


def abstract_shard(
    stored: Stored | StoredStack, dtype: np.dtype, backend: Backend, escapes: int | None
) -> Any:
    """What one device holds of a parameter. `escapes` is None where it stays dense."""
    if isinstance(stored, StoredStack):
        return stacks.abstract(stored.members.local, stored.local_shape, dtype, backend, escapes, stored.int4)
    if stored.columns is None:
        return jax.ShapeDtypeStruct(stored.local_shape, dtype)
    rows, columns = stored.local_shape
    return api.abstract((rows, columns), dtype, backend, escapes)


def abstract_stage(
    stage: Decoder,
    mesh: Mesh | None,
    backend: Backend,
    compress: bool,
    dtype: Callable[[Stored | StoredStack], np.dtype],
) -> Decoder:
    """The stage as `load_stage` would return it if escapes are as rare as usual, with no data.

    Without a mesh, it is what one device holds.
    """

    def describe(stored: Stored | StoredStack) -> Any:
        own = dtype(stored)
        return abstract_shard(stored, own, backend, 0 if compress and own.name == "bfloat16" else None)

    shards = jax.tree.map(describe, stage)
    if mesh is None:
        return shards
    sharding = NamedSharding(mesh, BY_SHARD)
    return jax.tree.map(
        lambda shard: jax.ShapeDtypeStruct(joined_shape(shard, mesh), shard.dtype, sharding=sharding), shards
    )


def load_stage(
    stage: Decoder,
    mesh: Mesh,
    backend: Backend,
    compress: bool,
    tensors: TensorSource,
    advance: Callable[[int], object],
    most: Callable[[int], int] = int,
) -> Decoder:
    """Fill in the shards of the stage's parameters that lie on this host.

    `advance` is told of the checkpoint's bytes as they are done. `most` gives the largest of a number over
    the stage's hosts, whose shards must agree on their room for escapes.
    """
    shards = [shard for shard, device in enumerate(mesh.devices.flat) if device in mesh.local_devices]

    devices = [mesh.devices.flat[shard] for shard in shards]

    def read(stored: Stored | StoredStack) -> list[Any]:
        if isinstance(stored, StoredStack):
            return read_members(stored, shards, tensors)  # they wait on the host, since a stack is large
        return list(map(jax.device_put, read_shards(stored, shards, tensors), devices))

    def plan(stored: Stored | StoredStack, escapes: int | None) -> Any:
        return abstract_shard(
            stored, dtype_of(stored, tensors), backend, None if escapes is None else most(escapes)
        )

    def encode(stored: Stored | StoredStack, parts: list[Any]) -> list[Any]:
        if isinstance(stored, StoredStack):
            placed = list(zip(parts, devices, strict=True))
            counts = [stacks.count_escapes(part, backend, device) for part, device in placed if compress]
            planned = plan(stored, max((count for count in counts if count is not None), default=None))
            return [stacks.encode_as(part, planned, device) for part, device in placed]
        if stored.columns is None:
            return parts
        planned = plan(stored, api.count_escapes(parts, backend) if compress else None)
        return [api.encode_as(part, planned) for part in parts]

    def join(*parts: jax.Array) -> jax.Array:
        sharding = NamedSharding(mesh, BY_SHARD)
        return jax.make_array_from_single_device_arrays(joined_shape(parts[0], mesh), sharding, list(parts))

    loaded = []
    for stored, parts in zip(declared(stage), one_ahead(read, declared(stage)), strict=True):
        loaded.append(jax.block_until_ready(jax.tree.map(join, *encode(stored, parts))))
        advance(stored_bytes(stored, tensors))
    return jax.tree.unflatten(jax.tree.structure(stage), loaded)


def one_ahead(read: Callable[[Any], Any], items: Sequence[Any]) -> Iterable[Any]:
    """Read the next tensor while this one is encoded."""
    with ThreadPoolExecutor(1, "infire-read") as reader:
        ahead = reader.submit(read, items[0])
        for item in items[1:]:
            ready, ahead = ahead.result(), reader.submit(read, item)
            yield ready
        yield ahead.result()


def joined_shape(shard: Any, mesh: Mesh) -> tuple[int, ...]:
    return (shard.shape[0] * mesh.size, *shard.shape[1:])


def bytes_of(tree: Any) -> int:
    """Of arrays or their shapes, summed over devices."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
