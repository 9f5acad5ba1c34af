"""From a checkpoint's tensors to a model's parameters on devices.

Loading streams: read a tensor, cut it, encode each shard on its device, drop it. The dense model never
exists whole. A parameter's arrays are its shards' arrays joined along axis 0, so under `shard_map` each
device sees just what was encoded for it.
"""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from infire_jax.checkpoint import TensorSource, aligned_empty
from infire_jax.errors import CheckpointError
from infire_jax.layers.stored import Stored
from infire_jax.models import Decoder, ModelConfig
from sharding import MESH_AXES
from unweight.api import DTYPES, abstract, count_escapes, encode_as
from unweight.backend import Backend

log = logging.getLogger("infire_jax")

BY_SHARD = jax.P(MESH_AXES)


def declared(model: Decoder) -> list[Stored]:
    return jax.tree.leaves(model)


def resolve_tying(config: ModelConfig, tensors: TensorSource) -> ModelConfig:
    """A tied checkpoint may hold either name, or both. If the two differ, transformers unties them."""
    embedding, head = f"{config.embedding_name}.weight", f"{ModelConfig.head_name}.weight"
    if config.head_name != config.embedding_name or head not in tensors.infos:
        return config
    if embedding not in tensors.infos:
        return dataclasses.replace(
            config, embedding_name=ModelConfig.head_name, head_name=ModelConfig.head_name
        )
    blocks = (slice(start, start + 4096) for start in range(0, config.vocab_size, 4096))
    if tensors.infos[head] == tensors.infos[embedding] and all(
        tensors.read(head, rows).tobytes() == tensors.read(embedding, rows).tobytes() for rows in blocks
    ):
        return config
    log.warning("tie_word_embeddings is set, but %s differs from the embedding, so it is used", head)
    return dataclasses.replace(config, head_name=ModelConfig.head_name)


def check_tensors(model: Decoder, tensors: TensorSource) -> int:
    """Find every fault before a weight is read. Returns the bytes of the tensors that the model uses."""
    shapes = {name: shape for stored in declared(model) for name, shape in stored.shapes.items()}
    if missing := [name for name in shapes if name not in tensors.infos]:
        raise CheckpointError(f"the checkpoint lacks the tensor {some(missing)}")
    for name, shape in shapes.items():
        info = tensors.infos[name]
        if info.dtype not in DTYPES:
            raise CheckpointError(
                f"the tensor {name} is {info.declared[0]}, which is not implemented; BF16, F16 and F32 are"
            )
        if info.shape != shape:
            raise CheckpointError(
                f"the tensor {name} has the shape {info.shape}, but config.json implies {shape}"
            )
    redundant = ("inv_freq", f"{ModelConfig.head_name}.weight")
    if unused := [name for name in tensors.infos if name not in shapes and not name.endswith(redundant)]:
        log.warning("config.json has no use for the tensor %s", some(unused))
    return sum(tensors.infos[name].nbytes for name in shapes)


def some(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def dtype_of(stored: Stored, tensors: TensorSource) -> np.dtype:
    """float32 holds any mixture exactly."""
    dtypes = {tensors.infos[name].dtype for name in stored.names}
    return dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)


def abstract_stage(
    stage: Decoder, mesh: Mesh, backend: Backend, compress: bool, dtype: Callable[[Stored], np.dtype]
) -> Decoder:
    """The stage as `load_stage` would return it if escapes are as rare as usual, with no data."""

    def describe(stored: Stored) -> Any:
        if stored.columns is None:
            return jax.ShapeDtypeStruct(stored.local_shape, dtype(stored))
        rows, columns = stored.local_shape
        return abstract(
            (rows, columns),
            dtype(stored),
            backend,
            0 if compress and dtype(stored).name == "bfloat16" else None,
        )

    def join(shard: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            joined_shape(shard, mesh), shard.dtype, sharding=NamedSharding(mesh, BY_SHARD)
        )

    return jax.tree.map(join, jax.tree.map(describe, stage))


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

    def read(stored: Stored) -> list[jax.Array]:
        parts = read_shards(stored, shards, tensors)
        return [
            jax.device_put(part, mesh.devices.flat[shard]) for shard, part in zip(shards, parts, strict=True)
        ]

    def join(*parts: jax.Array) -> jax.Array:
        sharding = NamedSharding(mesh, BY_SHARD)
        return jax.make_array_from_single_device_arrays(joined_shape(parts[0], mesh), sharding, list(parts))

    loaded = []
    for stored, parts in zip(declared(stage), one_ahead(read, declared(stage)), strict=True):
        if stored.columns is not None:
            escapes = count_escapes(parts, backend) if compress else None
            planned = abstract(
                parts[0].shape, parts[0].dtype, backend, escapes if escapes is None else most(escapes)
            )
            parts = [encode_as(part, planned) for part in parts]
        loaded.append(jax.block_until_ready(jax.tree.map(join, *parts)))
        advance(sum(tensors.infos[name].nbytes for name in stored.names))
    return jax.tree.unflatten(jax.tree.structure(stage), loaded)


def one_ahead(read: Callable[[Stored], Any], items: Sequence[Stored]) -> Iterable[Any]:
    """Read the next tensor while this one is encoded."""
    with ThreadPoolExecutor(1, "infire-read") as reader:
        ahead = reader.submit(read, items[0])
        for item in items[1:]:
            ready, ahead = ahead.result(), reader.submit(read, item)
            yield ready
        yield ahead.result()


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


def joined_shape(shard: Any, mesh: Mesh) -> tuple[int, ...]:
    return (shard.shape[0] * mesh.size, *shard.shape[1:])


def bytes_of(tree: Any) -> int:
    """Of arrays or their shapes, summed over devices."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
