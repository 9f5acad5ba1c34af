"""From options to loaded stages. Every mistake that can be found before a weight is read, is."""

import contextlib
import dataclasses
import logging
import os
from pathlib import Path
from typing import cast

from jax.sharding import Mesh

from infire_jax import loading
from infire_jax.checkpoint import commit_of, locate, open_tensors, read_model_settings, resolve
from infire_jax.engine import identity, placement, revisions, usage
from infire_jax.engine.compile_cache import shun_compile_cache, use_compile_cache
from infire_jax.engine.config import EngineConfig
from infire_jax.engine.contract import EngineInfo, Memory
from infire_jax.engine.devices import find_devices, report_share
from infire_jax.engine.kernels import choose_matmul
from infire_jax.engine.sides import Draft, Side, allocate
from infire_jax.engine.weights import load, local_devices, plan, ranks_of
from infire_jax.errors import ConfigError
from infire_jax.handover.contract import KVLayout, Role
from infire_jax.hosts.group import Hosts
from infire_jax.loading import bytes_of
from infire_jax.lora.fitting import adapted
from infire_jax.lora.peft import read_adapter
from infire_jax.models import Decoder, ModelConfig, read_config
from infire_jax.speculation.pairing import check_vocabulary, naming_the_draft
from infire_sharding import MeshSpec, Partition, stage_meshes
from unweight.backend import Backend

logger = logging.getLogger("infire_jax")


@placement.as_config_error()
def start(
    config: EngineConfig, role: Role, hosts: Hosts, given: Backend | None = None
) -> tuple[list[Side], EngineInfo, KVLayout]:
    """Prefill comes before decode, where each has a mesh. Every one of the `hosts` makes this call."""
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
    config = revisions.pinned(config, hosts)
    folder = locate(config.model, weights=False, revision=config.revision)
    settings = read_model_settings(folder)
    model = read_config(settings)
    placement.check_model(config, specs.values(), model)
    if config.speculation and role == "prefill":
        logger.warning("a prefill worker does not speculate; give those options to the decode workers")
    if drafts := config.draft_model is not None and role != "prefill" and hosts.rank == 0:
        config = check_draft(config, folder, model)
    if adapter := None if config.lora is None else read_adapter(config.lora, config.lora_revision):
        settings |= {"lora": adapter.digest()}  # for the fingerprint

    locate(config.model, revision=config.revision)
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
        fingerprint = identity.fingerprint(settings, whole, tensors)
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
        fingerprint,
        os.fspath(config.lora or ""),
    )
    if info.lora:
        logger.info("every reply has the adapter %s", info.lora)
    if config.weights == "unweight":
        report_dense(list(loaded[-1].values()))
    logger.info(
        "%s: weights at %.1f%% of the checkpoint's size, %s kernels, KV cache of %d tokens\n%s",
        *(
            f"{info.model} at {commit}" if (commit := commit_of(config.revision)) else info.model,
            100 * weights / dense_bytes,
            kernels,
            memory.kv_cache_tokens,
            placement.describe(reports),
        ),
    )
    return sides, info, layout


def check_draft(config: EngineConfig, folder: Path, model: ModelConfig) -> EngineConfig:
    """Returns the options with the commit of the draft model that was checked."""
    name = os.fspath(config.draft_model or "")
    with naming_the_draft(name):
        revision = resolve(name, config.draft_revision)
        draft_folder = locate(name, weights=False, revision=revision)
        draft = read_config(read_model_settings(draft_folder))
        check_vocabulary(os.fspath(config.model), folder, model.vocab_size, draft_folder, draft.vocab_size)
    return dataclasses.replace(config, draft_revision=revision)


def load_draft(config: EngineConfig, beside: list[Mesh], matmul: Backend | None) -> Draft:
    """Before the model is cut into stages, so that the cut allows for it."""
    stage = next(index for index, mesh in enumerate(beside) if mesh.local_devices)
    name, devices = os.fspath(config.draft_model or ""), beside[stage].local_devices[:1]
    meshes, matmul = stage_meshes(MeshSpec(), devices), matmul or choose_matmul(config, devices)
    with naming_the_draft(name):
        folder = locate(name, revision=config.draft_revision)
    with naming_the_draft(name), contextlib.closing(loading.TextTensors(open_tensors(folder))) as tensors:
        model = loading.resolve_tying(read_config(read_model_settings(folder)), tensors)
        dense_bytes = loading.check_tensors(Decoder(model, Partition()), tensors)
        planned = plan(config, "draft", MeshSpec(), meshes, Partition(), model, tensors, matmul, Hosts())
        return Draft(planned, load(config, planned, tensors, Hosts()), dense_bytes, stage)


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
