"""Where each layer lies, and how much room is left for the KV cache."""

import logging
import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import jax
from jax.sharding import Mesh

from infire_jax.engine.config import EngineConfig
from infire_jax.engine.devices import free_memory
from infire_jax.errors import ConfigError
from infire_jax.loading import bytes_of
from infire_jax.models import Decoder, ModelConfig
from sharding import Cost, MeshSpec, ShardingSpec, balance, read_sharding

log = logging.getLogger("infire_jax")

RESERVE = 0.05  # of a GPU's free memory, and at least a GiB, for the programs' temporaries
CPU_SHARE = 0.25  # of the host's free memory, for the KV cache


def sharding_of(config: EngineConfig) -> ShardingSpec:
    sizes = {"tensor": config.tensor_parallel_size, "pipeline": config.pipeline_parallel_size}
    if config.sharding is None:
        return ShardingSpec(mesh=MeshSpec(tensor=sizes["tensor"] or 1, pipeline=sizes["pipeline"] or 1))
    if any(sizes.values()):
        raise ConfigError(
            "give either a sharding or tensor_parallel_size and pipeline_parallel_size, not both"
        )
    return config.sharding if isinstance(config.sharding, ShardingSpec) else read_sharding(config.sharding)


def cut_stages(spec: MeshSpec, meshes: Sequence[Mesh], whole: Decoder) -> list[range]:
    """Each stage's layers. `whole` has the shapes of all the weights, as one stage would hold them.

    A step's time follows the bytes that it reads, so the embedding takes memory but no time.
    """
    if spec.stage_layers is not None and sum(spec.stage_layers) != len(whole.blocks):
        raise ConfigError(
            f"stage_layers adds up to {sum(spec.stage_layers)},"
            f" but must add up to the model's {len(whole.blocks)} layers"
        )
    embedding, head, *blocks = (
        bytes_of(part) / spec.stage_size
        for part in (whole.embedding, whole.head or whole.embedding, *whole.blocks)
    )
    shared = len(meshes) == 1 and whole.head is None
    limits = [min(map(room_on, mesh.local_devices), default=math.inf) for mesh in meshes]
    first, last = Cost(0, 0 if shared else embedding), Cost(head, head)
    counts = spec.stage_layers or balance([Cost(size, size) for size in blocks], limits, first, last)
    return [range(*span) for span in pairwise([0, *accumulate(counts)])]


def room_on(device: jax.Device) -> float:
    free = free_memory(device)
    return free if device.platform == "cpu" else free - max(RESERVE * free, 2**30)


def size_cache(
    config: EngineConfig,
    model: ModelConfig,
    meshes: Sequence[Mesh],
    page_bytes: Sequence[int],
    page_size: int,
) -> tuple[int, int]:
    """The pages of the KV cache, and the longest sequence. `page_bytes` is per stage, over its devices."""
    length = config.max_model_len or model.context
    if meshes[0].devices.flat[0].platform == "cpu":
        most = int(free_memory(meshes[0].devices.flat[0]) // sum(page_bytes))
        usual = max(int(most * CPU_SHARE), min(most, -(-(config.max_model_len or 0) // page_size)))
    else:
        most = usual = (
            min(
                int(room_on(device) * mesh.size // size)
                for mesh, size in zip(meshes, page_bytes, strict=True)
                for device in mesh.local_devices
            )
            - 1
        )
    if config.kv_cache_tokens is None:
        pages = min(usual, config.max_num_seqs * -(-length // page_size))
    elif (pages := -(-config.kv_cache_tokens // page_size)) > most:
        raise ConfigError(
            f"kv_cache_tokens is {config.kv_cache_tokens}, "
            f"but free memory holds only {max(most, 0) * page_size}"
        )
    if pages < 1:
        raise ConfigError("the weights leave no memory for the KV cache; use more devices")
    if pages * page_size < length:
        if config.max_model_len:
            raise ConfigError(
                f"max_model_len is {length}, but the KV cache holds only {pages * page_size} tokens"
            )
        log.warning(
            "the KV cache limits a sequence to %d of the model's %d tokens", pages * page_size, length
        )
    return pages, min(length, pages * page_size)


def describe(
    meshes: Sequence[Mesh], cuts: Sequence[range], weights: Sequence[int], pools: Sequence[int]
) -> str:
    rows = [("stage", "devices", "layers", "weights", "KV cache")]
    for stage, (mesh, layers, weight, pool) in enumerate(zip(meshes, cuts, weights, pools, strict=True)):
        devices = ",".join(str(device.id) for device in mesh.devices.flat)
        kind = mesh.devices.flat[0].platform
        rows.append(
            (
                str(stage),
                f"{kind} {devices}",
                f"{layers[0]}-{layers[-1]}",
                f"{weight / 2**20:,.0f} MiB",
                f"{pool / 2**20:,.0f} MiB",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
