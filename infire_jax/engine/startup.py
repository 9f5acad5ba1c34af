"""From options to loaded stages. Every mistake that can be found before a weight is read, is."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Sequence
from typing import cast

import jax
from jax.sharding import Mesh

from infire_jax import loading
from infire_jax.checkpoint import TensorSource, locate, open_tensors, read_json
from infire_jax.engine import identity, placement, usage
from infire_jax.engine.compile_cache import shun_compile_cache, use_compile_cache
from infire_jax.engine.config import EngineConfig
from infire_jax.engine.contract import EngineInfo, Memory, StageReport
from infire_jax.engine.devices import find_devices, report_share
from infire_jax.engine.inputs import Buckets
from infire_jax.engine.kernels import choose_matmul, settle_kernels
from infire_jax.engine.paging import Paging
from infire_jax.engine.pipeline import Pipeline
from infire_jax.engine.pool_size import size_cache
from infire_jax.engine.programs import Duty, Programs, paging_of, pool_shape
from infire_jax.engine.stage import Stage
from infire_jax.errors import ConfigError
from infire_jax.handover.contract import KVLayout, Role
from infire_jax.hosts.group import Hosts
from infire_jax.layers.attention.paged import PagedAttention
from infire_jax.loading import bytes_of
from infire_jax.lora.fitting import adapted
from infire_jax.lora.peft import read_adapter
from infire_jax.models import Decoder, ModelConfig, read_config
from infire_jax.progress import progress
from infire_jax.speculation.pairing import check_vocabulary, naming_the_draft
from sharding import MeshSpec, Partition, ShardingError, stage_meshes
from unweight.backend import Backend

logger = logging.getLogger("infire_jax")


@dataclasses.dataclass
class Plan:
    """How one mesh is to hold the model."""

    role: Duty
    model: ModelConfig
    meshes: list[Mesh]
    partition: Partition
    cuts: list[range]
    matmul: Backend
    attention: PagedAttention
    shapes: Decoder  # the whole model, with no data

    @property
    def ranks(self) -> list[list[int]]:
        return [ranks_of(mesh) for mesh in self.meshes]

    @property
    def paging(self) -> Paging:
        return paging_of(self.shapes, self.attention)

    @property
    def page_bytes(self) -> list[int]:
        """For each stage, over its devices."""
        page = bytes_of(pool_shape(self.shapes, self.meshes[0], self.attention, 0))
        return [page * self.paging.arrays(layers) for layers in self.cuts]


@dataclasses.dataclass
class Draft:
    """A draft model's weights. It lies whole on one device of rank 0, so it needs no other host."""

    plan: Plan
    parts: dict[int, Decoder]
    dense_bytes: int
    beside: int  # the stage of the model that shares its device


@dataclasses.dataclass
class Side:
    """One mesh, loaded."""

    pipeline: Pipeline
    platform: str
    pages: int
    length: int  # of the longest sequence
    vocab_size: int
    reports: list[StageReport]
    draft: "Side | None" = None


def start(
    config: EngineConfig, role: Role, hosts: Hosts, matmul: Backend | None = None
) -> tuple[list[Side], EngineInfo, KVLayout]:
    """Prefill comes before decode, where each has a mesh. Every one of the `hosts` makes this call."""
    try:
        return _start(config, role, hosts, matmul)
    except ShardingError as error:
        raise ConfigError(str(error)) from None


def _start(
    config: EngineConfig, role: Role, hosts: Hosts, given: Backend | None
) -> tuple[list[Side], EngineInfo, KVLayout]:
    spec = placement.sharding_of(config)
    specs, devices = spec.meshes(role), find_devices(config.cpu_devices)
    if hosts.count > 1:
        hosts.require_same(identity.shared_options(config, spec))
    meshes = {name: stage_meshes(each, devices) for name, each in specs.items()}
    placement.check_hosts(meshes, hosts.count)
    every = [mesh for each in meshes.values() for mesh in each]
    report_share(local_devices(every)[0])
    matmul = given or choose_matmul(config, local_devices(every))
    if spanning := any(len(ranks_of(mesh)) > 1 for mesh in every):
        matmul = identity.with_equal_threads(matmul, hosts)
        shun_compile_cache()
    else:
        use_compile_cache()
    settings = read_json(locate(os.fspath(config.model), weights=False) / "config.json")
    model = read_config(settings)
    placement.check_model(config, specs.values(), model)
    if config.speculation and role == "prefill":
        logger.warning("a prefill worker does not speculate; give those options to the decode workers")
    if drafts := config.draft_model is not None and role != "prefill" and hosts.rank == 0:
        check_draft(config, model)
    if adapter := None if config.lora is None else read_adapter(config.lora):
        settings |= {"lora": adapter.digest()}  # for the fingerprint

    folder = locate(os.fspath(config.model))
    with contextlib.closing(loading.TextTensors(open_tensors(folder))) as tensors:
        model = loading.resolve_tying(model, tensors)
        whole = Decoder(model, Partition())
        dense_bytes = loading.check_tensors(whole, tensors)
        model, source = adapted(adapter, os.fspath(config.model), model, tensors)
        draft = load_draft(config, [*meshes.values()][-1], given) if drafts else None
        plans = [
            plan(
                config,
                cast(Role, name),
                each,
                meshes[name],
                Partition(each.stage_size, spec.rules, each.expert),
                model,
                source,
                matmul,
                hosts,
            )
            for name, each in specs.items()
        ]
        alone = role == "both" and hosts.count == 1
        fingerprint = "" if alone else identity.fingerprint(settings, whole, tensors)
        layout = identity.kv_layout(plans[0].shapes, plans[0].attention, fingerprint)
        if layout != identity.kv_layout(plans[-1].shapes, plans[-1].attention, fingerprint):
            raise ConfigError("prefill and decode got attention kernels whose KV pages differ")
        hosts.require_same(
            {
                "the model": fingerprint,
                "the KV layout": str(layout),
                "the weights' layout": plans[0].matmul.coded.__name__,
            }
        )
        if spanning:
            hosts.require_same(identity.kernels_of(plans[0].matmul, plans[0].attention))
        loaded = [load(config, each, source, hosts) for each in plans]
    sides = [
        allocate(
            config, each, parts, hosts if each is plans[0] else Hosts(), draft if each is plans[-1] else None
        )
        for each, parts in zip(plans, loaded, strict=True)
    ]

    reports = [report for side in sides for report in side.reports]
    if draft and sides[-1].draft:
        reports, dense_bytes = reports + sides[-1].draft.reports, dense_bytes + draft.dense_bytes
    weights, pools = sum(each.weight_bytes for each in reports), sum(each.kv_cache_bytes for each in reports)
    memory = Memory(weights, dense_bytes, pools, sides[-1].pipeline.buckets.paging.capacity(sides[-1].pages))
    length, kernels = min(side.length for side in sides), plans[-1].matmul.name
    info = EngineInfo(
        str(config.model),
        folder,
        model.architecture,
        model.vocab_size,
        length,
        config.weights,
        kernels,
        memory,
    )
    if config.weights == "unweight":
        report_dense(list(loaded[-1].values()))
    logger.info(
        "%s: weights at %.1f%% of the checkpoint's size, %s kernels, KV cache of %d tokens\n%s",
        *(
            info.model,
            100 * weights / dense_bytes,
            kernels,
            memory.kv_cache_tokens,
            placement.describe(reports),
        ),
    )
    return sides, info, layout


def ranks_of(mesh: Mesh) -> list[int]:
    return sorted({device.process_index for device in mesh.devices.flat})


def local_devices(meshes: Sequence[Mesh]) -> list[jax.Device]:
    return [device for mesh in meshes for device in mesh.local_devices]


def plan(
    config: EngineConfig,
    role: Duty,
    spec: MeshSpec,
    meshes: list[Mesh],
    partition: Partition,
    model: ModelConfig,
    tensors: TensorSource,
    matmul: Backend,
    hosts: Hosts,
) -> Plan:
    whole, dtype = Decoder(model, partition), functools.partial(loading.dtype_of, tensors=tensors)

    @functools.cache
    def shapes(backend: Backend) -> Decoder:
        return loading.abstract_stage(whole, meshes[0], backend, config.weights == "unweight", dtype)

    matmul, attention = settle_kernels(config, matmul, local_devices(meshes), shapes)
    cuts = placement.cut_stages("decode" if role == "draft" else role, spec, meshes, shapes(matmul), hosts)
    return Plan(role, model, meshes, partition, cuts, matmul, attention, shapes(matmul))


def load(config: EngineConfig, plan: Plan, tensors: TensorSource, hosts: Hosts) -> dict[int, Decoder]:
    """This host's stages, by their place."""
    compress = config.weights == "unweight"
    parts = {
        index: Decoder(plan.model, plan.partition, layers)
        for index, layers in enumerate(plan.cuts)
        if hosts.rank in plan.ranks[index]
    }

    def most(ranks: list[int], value: int) -> int:
        return max(hosts.gather(value, ranks))

    sizes = [
        loading.stored_bytes(each, tensors) for part in parts.values() for each in loading.declared(part)
    ]
    with progress("encoding" if compress else "loading", sum(sizes)) as bar:
        return {
            index: loading.load_stage(
                part,
                plan.meshes[index],
                plan.matmul,
                compress,
                tensors,
                bar.update,
                functools.partial(most, plan.ranks[index]),
            )
            for index, part in parts.items()
        }


def check_draft(config: EngineConfig, model: ModelConfig) -> None:
    name = os.fspath(config.draft_model or "")
    with naming_the_draft(name):
        draft = read_config(read_json(locate(name, weights=False) / "config.json"))
        check_vocabulary(os.fspath(config.model), model.vocab_size, name, draft.vocab_size)


def load_draft(config: EngineConfig, beside: list[Mesh], matmul: Backend | None) -> Draft:
    """Before the model is cut into stages, so that the cut allows for it."""
    stage = next(index for index, mesh in enumerate(beside) if mesh.local_devices)
    name, devices = os.fspath(config.draft_model or ""), beside[stage].local_devices[:1]
    meshes, matmul = stage_meshes(MeshSpec(), devices), matmul or choose_matmul(config, devices)
    with (
        naming_the_draft(name),
        contextlib.closing(loading.TextTensors(open_tensors(folder := locate(name)))) as tensors,
    ):
        model = loading.resolve_tying(read_config(read_json(folder / "config.json")), tensors)
        dense_bytes = loading.check_tensors(Decoder(model, Partition()), tensors)
        planned = plan(config, "draft", MeshSpec(), meshes, Partition(), model, tensors, matmul, Hosts())
        return Draft(planned, load(config, planned, tensors, Hosts()), dense_bytes, stage)


def allocate(
    config: EngineConfig, plan: Plan, parts: dict[int, Decoder], hosts: Hosts, draft: Draft | None
) -> Side:
    """Give the KV cache the memory that the weights have left. A draft model gets as many pages."""
    page_bytes, role = plan.page_bytes, cast(Role, plan.role)
    if draft:  # on one device, but the fullest one limits them all
        page_bytes[draft.beside] += draft.plan.page_bytes[0] * plan.meshes[draft.beside].size
    pages, length = size_cache(config, role, plan.model, plan.meshes, page_bytes, plan.paging, hosts)
    side = assemble(config, plan, parts, hosts, pages, length)
    if draft:
        reach = min(length, draft.plan.model.context, draft.plan.paging.capacity(pages))
        if reach < length:
            logger.warning("the draft model guesses only within the first %d of %d tokens", reach, length)
        side.draft = assemble(config, draft.plan, draft.parts, Hosts(), pages, max(reach, 1))
    return side


def assemble(
    config: EngineConfig, plan: Plan, parts: dict[int, Decoder], hosts: Hosts, pages: int, length: int
) -> Side:
    meshes, attention = plan.meshes, plan.attention
    rows = config.max_num_seqs if plan.role == "prefill" else config.decode_tokens
    buckets = Buckets(rows, config.max_num_batched_tokens, plan.paging, length)
    stages = {
        index: Stage(part, Programs(part, meshes[index], attention, pages, buckets), hosts.fail)
        for index, part in parts.items()
    }
    sizes = hosts.gather(
        [[index, bytes_of(stage.weights), bytes_of(stage.pools)] for index, stage in stages.items()]
    )
    by_stage = {index: rest for host in sizes for index, *rest in host}
    reports = [
        StageReport(plan.role, index, placement.device_names(mesh, hosts.count), layers, *by_stage[index])
        for index, (mesh, layers) in enumerate(zip(meshes, plan.cuts, strict=True))
    ]
    pipeline = Pipeline(stages, plan.ranks, buckets, hosts, plan.role)
    return Side(pipeline, meshes[0].devices.flat[0].platform, pages, length, plan.model.vocab_size, reports)


def report_dense(parts: list[Decoder]) -> None:
    matrices = usage.matrices(parts)
    dense = [matrix for matrix in matrices if not matrix.compressed]
    if bytes_of(dense) > 0.01 * bytes_of(matrices):  # a router is too small to shrink, or to matter
        dtypes = sorted({matrix.dtype.name for matrix in dense} - {"bfloat16"})
        why = (
            f"only bfloat16 is compressed, and {' and '.join(dtypes)} is never rounded"
            if dtypes
            else "they would not shrink"
        )
        logger.warning("%d of %d matrices stay dense: %s", len(dense), len(matrices), why)
