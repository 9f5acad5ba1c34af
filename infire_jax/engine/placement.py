"""Where each layer lies, and how much room is left for the KV cache."""

import logging
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise

import jax
from jax.sharding import Mesh

from infire_jax.engine.config import EngineConfig
from infire_jax.engine.contract import StageReport
from infire_jax.engine.devices import free_memory
from infire_jax.errors import ConfigError
from infire_jax.handover.contract import BLOCK_TOKENS, Role
from infire_jax.handover.exports import BLOCKS_AHEAD_IN_ALL
from infire_jax.handover.fetches import STAGED_BLOCKS
from infire_jax.hosts.group import Hosts
from infire_jax.loading import bytes_of
from infire_jax.models import Decoder, ModelConfig
from sharding import Cost, MeshSpec, ShardingError, ShardingSpec, balance, check_fit, read_sharding

log = logging.getLogger("infire_jax")

RESERVE = 0.05  # of a GPU's free memory, and at least a GiB, for the programs' temporaries
CPU_SHARE = 0.25  # of the host's free memory, for the KV cache
# Every token of a decode step meets the head, but only a prompt's last. A shared mesh lies between.
HEAD_SHARE: dict[Role, float] = {"decode": 1.0, "both": 0.5, "prefill": 0.0}


def sharding_of(config: EngineConfig) -> ShardingSpec:
    sizes = {"tensor": config.tensor_parallel_size, "pipeline": config.pipeline_parallel_size}
    if config.sharding is None:
        return ShardingSpec(mesh=MeshSpec(tensor=sizes["tensor"] or 1, pipeline=sizes["pipeline"] or 1))
    if any(sizes.values()):
        raise ConfigError(
            "give either a sharding or tensor_parallel_size and pipeline_parallel_size, not both"
        )
    if not isinstance(config.sharding, ShardingSpec | str | os.PathLike):
        raise ConfigError(f"sharding must be a file's path or a ShardingSpec, not {config.sharding!r}")
    try:
        return (
            config.sharding if isinstance(config.sharding, ShardingSpec) else read_sharding(config.sharding)
        )
    except ShardingError as error:
        raise ConfigError(str(error)) from None


def check_hosts(meshes: Mapping[str, Sequence[Mesh]], hosts: int) -> None:
    if hosts > 1 and "both" not in meshes:
        raise ConfigError(
            "hosts that share a coordinator run one [mesh]; to put prefill and decode on different hosts,"
            " start a worker on each with --role, behind `infire route`"
        )
    used = {device.process_index for each in meshes.values() for mesh in each for device in mesh.devices.flat}
    if idle := set(range(hosts)) - used:
        theirs = [place for place, device in enumerate(jax.devices()) if device.process_index == min(idle)]
        raise ConfigError(f"the sharding uses no device of host {min(idle)}, which has the devices {theirs}")
    if hosts == 1 and used != {0}:
        raise ConfigError("the sharding spans processes, which takes `infire serve --coordinator`")


def check_model(config: EngineConfig, specs: Iterable[MeshSpec], model: ModelConfig) -> None:
    """What config.json alone shows, before any weight is downloaded."""
    if (config.max_model_len or 0) > model.context:
        raise ConfigError(
            f"max_model_len is {config.max_model_len}, but the model has only {model.context} positions"
        )
    if config.kv_cache_tokens and config.kv_cache_tokens < (config.max_model_len or 0):
        raise ConfigError(
            f"max_model_len is {config.max_model_len},"
            f" but the KV cache holds only {config.kv_cache_tokens} tokens"
        )
    for spec in specs:
        if spec.pipeline > model.layers:
            raise ConfigError(
                f"pipeline is {spec.pipeline}, but the model has {model.layers} layers;"
                f" choose from 1 to {model.layers}"
            )
        if spec.stage_layers is not None and sum(spec.stage_layers) != model.layers:
            raise ConfigError(
                f"stage_layers adds up to {sum(spec.stage_layers)},"
                f" but must add up to the model's {model.layers} layers"
            )


def cut_stages(
    role: Role, spec: MeshSpec, meshes: Sequence[Mesh], whole: Decoder, hosts: Hosts
) -> list[range]:
    """Each stage's layers. `whole` has the shapes of all the weights, as one stage would hold them.

    A step's time follows the bytes that it reads, so the embedding takes memory but no time.
    """
    embedding, head, *blocks = (
        bytes_of(part) / spec.stage_size
        for part in (whole.embedding, whole.head or whole.embedding, *whole.blocks)
    )
    shared = len(meshes) == 1 and whole.head is None
    rooms = hosts.gather([min(map(room_on, mesh.local_devices), default=math.inf) for mesh in meshes])
    limits = [min(by_host) for by_host in zip(*rooms, strict=True)]
    first, last = Cost(0, 0 if shared else embedding), Cost(HEAD_SHARE[role] * head, head)
    layers = [Cost(size, size) for size in blocks]
    if spec.stage_layers:
        check_fit(layers, limits, first, last, spec.stage_layers)
    counts = spec.stage_layers or balance(layers, limits, first, last)
    return [range(*span) for span in pairwise([0, *accumulate(counts)])]


def room_on(device: jax.Device) -> float:
    free = free_memory(device)
    return free if device.platform == "cpu" else free - max(RESERVE * free, 2**30)


def size_cache(
    config: EngineConfig,
    role: Role,
    model: ModelConfig,
    meshes: Sequence[Mesh],
    page_bytes: Sequence[int],
    page_size: int,
    hosts: Hosts,
) -> tuple[int, int]:
    """The pages of the KV cache, and the longest sequence. `page_bytes` is per stage, over its devices."""
    length = config.max_model_len or model.context
    if meshes[0].devices.flat[0].platform == "cpu":
        local = sum(
            size * len(mesh.local_devices) / mesh.size for mesh, size in zip(meshes, page_bytes, strict=True)
        )
        most = int(free_memory(jax.local_devices(backend="cpu")[0]) // local)
        usual = max(int(most * CPU_SHARE), min(most, -(-(config.max_model_len or 0) // page_size)))
    else:
        # Beside the pool lie its null page and, whole on every device, the blocks of a hand-over.
        blocks = {"both": 0, "prefill": BLOCKS_AHEAD_IN_ALL + config.max_num_seqs, "decode": STAGED_BLOCKS}[
            role
        ]
        most = usual = min(
            int(room_on(device) * mesh.size // size) - 1 - blocks * BLOCK_TOKENS // page_size * mesh.size
            for mesh, size in zip(meshes, page_bytes, strict=True)
            for device in mesh.local_devices
        )
    most, usual = map(min, zip(*hosts.gather([most, usual]), strict=True))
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


def device_names(mesh: Mesh, hosts: int) -> tuple[str, ...]:
    """By their place in `jax.devices()`, as a sharding file names them."""
    places = jax.devices(mesh.devices.flat[0].platform)
    return tuple(
        f"{device.platform}:{places.index(device)}" + (f"@host{device.process_index}" if hosts > 1 else "")
        for device in mesh.devices.flat
    )


def describe(reports: Sequence[StageReport]) -> str:
    rows = [("stage", "devices", "layers", "weights", "KV cache")] + [
        (
            f"{report.mesh} {report.stage}".removeprefix("both "),
            " ".join(report.devices),
            f"{report.layers[0]}-{report.layers[-1]}",
            f"{report.weight_bytes / 2**20:,.0f} MiB",
            f"{report.kv_cache_bytes / 2**20:,.0f} MiB",
        )
        for report in reports
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
