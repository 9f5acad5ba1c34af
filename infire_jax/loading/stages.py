"""Turns a stage's declared parameters into arrays on its devices, or into their shapes alone."""

import functools
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from infire_jax.checkpoint import TensorSource
from infire_jax.kernels.registry import kernel_for
from infire_jax.kernels.workload import MatmulShape
from infire_jax.layers.low_rank import LowRank
from infire_jax.layers.stored import Stored, StoredStack
from infire_jax.loading.inventory import declared, dtype_of, instances, stored_bytes
from infire_jax.loading.shards import read_members, read_shards
from infire_jax.models import Decoder
from infire_sharding import MESH_AXES
from unweight import Packed, Stack, api, stacks
from unweight.backend import Backend
from unweight.formats import WeightFormat

logger = logging.getLogger("infire_jax")

BY_SHARD = jax.P(MESH_AXES)


def abstract_shard(
    stored: Stored | StoredStack, dtype: np.dtype, backend: Backend, floats: WeightFormat, escapes: int = 0
) -> Any:
    """What one device holds of a parameter, with no data. `floats` is the format of `--weights`."""
    if stored.columns is None:
        return jax.ShapeDtypeStruct(stored.local_shape, dtype)
    held, (rows, columns) = stored.format.held_as(floats), stored.local_shape
    shard: Packed | Stack
    if isinstance(stored, StoredStack):
        shard = stacks.abstract(stored.members.local, (rows, columns), dtype, backend, escapes, held)
    else:
        shard = api.abstract((rows, columns), dtype, backend, escapes, held)
    return shard.with_backend(kernel_for(MatmulShape.of(shard, held), backend))


def abstract_stage(
    stage: Decoder,
    mesh: Mesh | None,
    backend: Backend,
    floats: WeightFormat,
    dtype: Callable[[Stored | StoredStack], np.dtype],
) -> Decoder:
    """The stage as `load_stage` would return it if escapes are as rare as usual, with no data.

    Without a mesh, it is what one device holds.
    """
    shards = jax.tree.map(lambda stored: abstract_shard(stored, dtype(stored), backend, floats), stage)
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
    floats: WeightFormat,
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

    def encode(stored: Stored | StoredStack, parts: list[Any]) -> list[Any]:
        if stored.columns is None:
            return parts
        plan = functools.partial(abstract_shard, stored, dtype_of(stored, tensors), backend, floats)
        planned, placed = plan(), list(zip(parts, devices, strict=True))
        if planned.compressed:
            count, kernels = stored.format.held_as(floats).count_escapes, planned.backend
            counts = (
                [int(count(member, kernels, device)) for part, device in placed for member in part]
                if isinstance(planned, Stack)  # `int` waits, so that members do not pile up on a device
                else [count(part, kernels) for part in parts]
            )
            planned = plan(most(max(map(int, counts))))
        if isinstance(planned, Stack):
            return [stacks.encode_as(part, planned, device) for part, device in placed]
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
    """The bytes of a tree of arrays or of their shapes, summed over devices."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def report_dense(parts: list[Decoder]) -> None:
    """Warn if much of a model that was to be compressed stays dense. An adapter's factors do not count."""
    matrices = [each for each in instances(Packed | Stack | LowRank, parts) if not isinstance(each, LowRank)]
    dense = [matrix for matrix in matrices if not (matrix.compressed or matrix.layout.quantized)]
    if bytes_of(dense) > 0.01 * bytes_of(matrices):  # a router is too small to shrink, or to matter
        dtypes = sorted({matrix.dtype.name for matrix in dense} - {"bfloat16"})
        why = (
            f"only bfloat16 is compressed, and {' and '.join(dtypes)} is never rounded"
            if dtypes
            else "they would not shrink"
        )
        logger.warning("%d of %d matrices stay dense: %s", len(dense), len(matrices), why)
