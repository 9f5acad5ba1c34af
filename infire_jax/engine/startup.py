"""From options to loaded stages. Every mistake that can be found before a weight is read, is."""

import contextlib
import functools
import logging

import jax

from infire_jax import loading
from infire_jax.checkpoint import locate, open_tensors, read_json
from infire_jax.engine import placement
from infire_jax.engine.config import EngineConfig
from infire_jax.engine.contract import EngineInfo, Memory
from infire_jax.engine.devices import find_devices, use_compile_cache
from infire_jax.engine.inputs import Buckets
from infire_jax.engine.kernels import choose_matmul, settle_kernels
from infire_jax.engine.pipeline import Pipeline, Stage
from infire_jax.engine.programs import Programs, pool_shapes
from infire_jax.errors import ConfigError
from infire_jax.loading import bytes_of
from infire_jax.models import Decoder, read_config
from infire_jax.progress import progress
from sharding import Partition, stage_meshes
from unweight import Packed
from unweight.backend import Backend

log = logging.getLogger("infire_jax")


def start(config: EngineConfig, matmul: Backend | None = None) -> tuple[Pipeline, EngineInfo]:
    spec = placement.sharding_of(config)
    meshes = stage_meshes(spec.mesh, find_devices(config.cpu_devices))
    use_compile_cache()
    local = [device for mesh in meshes for device in mesh.local_devices]
    matmul = matmul or choose_matmul(config, local)
    model = read_config(read_json(locate(config.model, weights=False) / "config.json"))
    if (config.max_model_len or 0) > model.context:
        raise ConfigError(
            f"max_model_len is {config.max_model_len}, but the model has only {model.context} positions"
        )

    folder, compress = locate(config.model), config.weights == "unweight"
    partition = Partition(spec.mesh.stage_size, spec.rules)
    with contextlib.closing(open_tensors(folder)) as tensors:
        model = loading.resolve_tying(model, tensors)
        whole = Decoder(model, partition)
        dense_bytes = loading.check_tensors(whole, tensors)
        dtype = functools.partial(loading.dtype_of, tensors=tensors)
        shapes = functools.cache(
            lambda backend: loading.abstract_stage(whole, meshes[0], backend, compress, dtype)
        )
        matmul, attention = settle_kernels(config, matmul, local, shapes)
        cuts = placement.cut_stages(spec.mesh, meshes, shapes(matmul))
        parts = [Decoder(model, partition, layers) for layers in cuts]
        names = [name for part in parts for stored in loading.declared(part) for name in stored.names]
        with progress(
            "encoding" if compress else "loading", sum(tensors.infos[name].nbytes for name in names)
        ) as bar:
            parts = [
                loading.load_stage(part, mesh, matmul, compress, tensors, bar.update)
                for part, mesh in zip(parts, meshes, strict=True)
            ]

    page_bytes = [
        bytes_of(pool_shapes(part, mesh, attention, 0)) for part, mesh in zip(parts, meshes, strict=True)
    ]
    pages, length = placement.size_cache(config, model, meshes, page_bytes, attention.page_size)
    buckets = Buckets(
        config.max_num_seqs,
        config.max_num_batched_tokens,
        attention.page_size,
        -(-length // attention.page_size),
    )
    stages = [
        Stage.of(part, Programs(part, mesh, attention, pages, buckets))
        for part, mesh in zip(parts, meshes, strict=True)
    ]

    weights, pools = (
        [bytes_of(stage.weights) for stage in stages],
        [bytes_of(stage.pools) for stage in stages],
    )
    memory = Memory(sum(weights), dense_bytes, sum(pools), pages * attention.page_size)
    info = EngineInfo(
        str(config.model),
        folder,
        model.architecture,
        model.vocab_size,
        length,
        config.weights,
        matmul.name,
        memory,
    )
    if compress:
        report_dense(parts)
    log.info(
        "%s: weights at %.1f%% of the checkpoint's size, %s kernels, KV cache of %d tokens\n%s",
        *(info.model, 100 * memory.weight_bytes / dense_bytes, info.kernels, memory.kv_cache_tokens),
        placement.describe(meshes, cuts, weights, pools),
    )
    return Pipeline(stages, buckets), info


def report_dense(parts: list[Decoder]) -> None:
    leaves = jax.tree.leaves(parts, is_leaf=lambda node: isinstance(node, Packed))
    matrices = [leaf for leaf in leaves if isinstance(leaf, Packed)]
    if dense := [matrix for matrix in matrices if not matrix.compressed]:
        dtypes = sorted({matrix.dtype.name for matrix in dense} - {"bfloat16"})
        why = (
            f"only bfloat16 is compressed, and {' and '.join(dtypes)} is never rounded"
            if dtypes
            else "they would not shrink"
        )
        log.warning("%d of %d matrices stay dense: %s", len(dense), len(matrices), why)
