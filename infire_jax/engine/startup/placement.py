"""Places a model's layers on meshes and pipeline stages."""

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax
from jax.sharding import Mesh

from infire_jax.columns import format_table
from infire_jax.contracts.cache_spec import joined_layers
from infire_jax.contracts.engine import StageReport
from infire_jax.contracts.kv_transfer import Role
from infire_jax.distributed.group import Hosts
from infire_jax.engine.config import EngineConfig
from infire_jax.engine.startup.devices import room_on
from infire_jax.errors import ConfigError
from infire_jax.loading import bytes_of
from infire_jax.models import Decoder, ModelConfig
from infire_sharding import (
    Cost,
    MeshSpec,
    Partition,
    ShardingError,
    ShardingSpec,
    balance,
    check_fit,
    read_sharding,
    spans_of,
)

# Every token of a decode step meets the head, but only a prompt's last. A shared mesh lies between.
HEAD_SHARE: dict[Role, float] = {"decode": 1.0, "both": 0.5, "prefill": 0.0}


@contextlib.contextmanager
def as_config_error() -> Iterator[None]:
    """Raise a `ShardingError` as a `ConfigError`, which the entry points know."""
    try:
        yield
    except ShardingError as error:
        raise ConfigError(str(error)) from None


@as_config_error()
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
    return config.sharding if isinstance(config.sharding, ShardingSpec) else read_sharding(config.sharding)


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
    """Refuse options that config.json alone rules out, before any weight is downloaded."""
    if (config.max_model_len or 0) > model.context:
        raise ConfigError(
            f"max_model_len is {config.max_model_len}, but the model has only {model.context} positions"
        )
    whole = Decoder(model, Partition())
    windows = [spec.window for spec in whole.cache_specs if spec.window]
    outgrows_pool = any(window < (config.kv_cache_tokens or 0) for window in windows)
    if config.kv_cache_tokens and config.kv_cache_tokens < (config.max_model_len or 0) and not outgrows_pool:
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
        joined = uncut_layers(whole)
        starts = {layers.start for layers in spans_of(spec.stage_layers or ())}
        if starts & joined or spec.pipeline > model.layers - len(joined):
            raise ConfigError(
                "layers that share a KV cache or an indexer must lie in one pipeline stage, so no stage can"
                f" begin at layer {', '.join(map(str, sorted(joined)))}"
            )


def uncut_layers(whole: Decoder) -> frozenset[int]:
    """The layers at which no stage can begin: they read a cache from before, or what a block hands on."""
    fed = {layer for layer, block in enumerate(whole.blocks) if block.joined}
    return joined_layers(whole.cache_specs) | fed


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The bytes of weights that one device of a stage holds of each part of a model."""

    embedding: int
    blocks: tuple[int, ...]
    head: int  # with the last norm
    tied: int  # the bytes that both of those count, since the head is the embedding
    joined: frozenset[int] = frozenset()  # the layers at which no stage can begin

    @classmethod
    def of(cls, whole: Decoder, devices: int) -> "Footprint":
        """The footprint of `whole`, which has the shapes of all the weights, joined over `devices`."""
        first, last = (whole.embedding, whole.layer_inputs), (whole.norm, whole.head or whole.embedding)
        parts = first, last, *whole.blocks
        embedding, head, *blocks = (bytes_of(part) // devices for part in parts)
        tied = bytes_of(whole.embedding) // devices if whole.head is None else 0
        return cls(embedding, tuple(blocks), head, tied, uncut_layers(whole))

    def of_stage(self, layers: range) -> int:
        first, last = layers.start == 0, layers.stop == len(self.blocks)
        ends = self.embedding * first + self.head * last - self.tied * (first and last)
        return ends + sum(self.blocks[layers.start : layers.stop])


def cut_stages(
    role: Role, spec: MeshSpec, meshes: Sequence[Mesh], whole: Decoder, hosts: Hosts
) -> list[range]:
    """Each stage's layers. `whole` has the shapes of all the weights, as one stage would hold them."""
    own = [[room_on(device, mesh.size) for device in mesh.local_devices] for mesh in meshes]
    rooms = hosts.gather([min(each, default=math.inf) for each in own])
    limits = [min(by_host) for by_host in zip(*rooms, strict=True)]
    return spans_of(cut_layers(role, spec, Footprint.of(whole, spec.stage_size), limits))


def cut_layers(role: Role, spec: MeshSpec, sizes: Footprint, limits: Sequence[float]) -> Sequence[int]:
    """The number of layers in each stage. Time follows the bytes read, so the embedding takes only memory."""
    first = Cost(0, sizes.embedding - (sizes.tied if spec.pipeline == 1 else 0))
    last = Cost(HEAD_SHARE[role] * sizes.head, sizes.head)
    if spec.stage_layers:
        check_fit([Cost(size, size) for size in sizes.blocks], limits, first, last, spec.stage_layers)
        return spec.stage_layers
    bounds = [layer for layer in range(len(sizes.blocks) + 1) if layer not in sizes.joined]
    runs = [sum(sizes.blocks[start:stop]) for start, stop in itertools.pairwise(bounds)]
    counts = balance([Cost(size, size) for size in runs], limits, first, last)
    return tuple(bounds[span.stop] - bounds[span.start] for span in spans_of(counts))


def device_names(mesh: Mesh, hosts: int) -> tuple[str, ...]:
    """The devices' names: by their numbers, or among several hosts by their places in a sharding."""
    if hosts == 1:
        return tuple(f"{device.platform}:{device.local_hardware_id}" for device in mesh.devices.flat)
    places = jax.devices(mesh.devices.flat[0].platform)
    return tuple(
        f"{each.platform}:{places.index(each)}@host{each.process_index}" for each in mesh.devices.flat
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
    return format_table(rows)
