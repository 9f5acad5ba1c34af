"""From a model's name to a `Model`, by the engine's own loader and kernels."""

import contextlib
import functools
import os
from typing import Any

from jax.sharding import Mesh

from infire_jax import loading
from infire_jax.checkpoint import locate, open_tensors, read_json
from infire_jax.engine import placement
from infire_jax.engine.config import DEFAULT_MODEL, STANDALONE_OPTIONS, EngineConfig
from infire_jax.engine.devices import find_devices
from infire_jax.engine.kernels import choose_matmul, settle_matmul
from infire_jax.errors import ConfigError
from infire_jax.frontend.model_defaults import read_model_defaults
from infire_jax.lora import base
from infire_jax.lora.fitting import check_fit
from infire_jax.lora.peft import read_adapter
from infire_jax.models import Decoder, read_config
from infire_jax.progress import progress
from infire_jax.standalone.model import Model, Origin
from infire_jax.text.tokenizer import Tokenizer
from sharding import Partition, ShardingError, stage_meshes
from unweight.backend import Backend


def load_model(model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> Model:
    """Load a model as a Flax NNX module, whose matrices stay compressed.

    Args:
        model: A Hugging Face id, a local Hugging Face folder or a bundle.
        **options: As for `LLM`: `lora`, `weights`, `kernels`, `tensor_parallel_size`, a `sharding` of one
            stage, `cpu_threads` and `cpu_devices`.
    """
    if unknown := [name for name in options if name not in STANDALONE_OPTIONS]:
        raise ConfigError(f"load_model has no option {unknown[0]}; it has {', '.join(STANDALONE_OPTIONS)}")
    config, name = EngineConfig(model=model, **options), os.fspath(model)
    mesh, partition = _lay_out(config)
    folder, compress = locate(name, weights=False), config.weights == "unweight"
    architecture, tokenizer = read_config(read_json(folder / "config.json")), Tokenizer(folder)
    stop_ids = tokenizer.stop_ids | read_model_defaults(folder).stop_ids
    adapter = None if config.lora is None else read_adapter(config.lora)
    with contextlib.closing(loading.TextTensors(open_tensors(locate(name)))) as tensors:
        architecture = loading.resolve_tying(architecture, tensors)
        decoder = Decoder(architecture, partition)
        size = loading.check_tensors(decoder, tensors)
        if adapter:
            check_fit(adapter, name, architecture, tensors)
        matmul = choose_matmul(config, mesh.local_devices)
        if type(matmul) is not Backend:
            dtype = functools.partial(loading.dtype_of, tensors=tensors)
            devices = mesh.local_devices[: 1 if matmul.name.startswith("cpu") else None]
            shapes = loading.abstract_stage(decoder, None, matmul, compress, dtype)
            matmul = settle_matmul(config, matmul, tuple(devices), shapes)
        with progress("encoding" if compress else "loading", size) as bar:
            decoder = loading.load_stage(decoder, mesh, matmul, compress, tensors, bar.update)
        loaded = Model(
            decoder, Origin(name, base.fingerprint(tensors), architecture, tokenizer, stop_ids, mesh)
        )
    return loaded.with_factors(dict(adapter.factors)) if adapter else loaded


def _lay_out(config: EngineConfig) -> tuple[Mesh, Partition]:
    spec = placement.sharding_of(config)
    if spec.mesh is None or spec.mesh.pipeline > 1:
        raise ConfigError(
            "a model outside the engine lies on one [mesh] with no pipeline; use tensor or expert parallelism"
        )
    try:
        (mesh,) = stage_meshes(spec.mesh, find_devices(config.cpu_devices))
    except ShardingError as error:
        raise ConfigError(str(error)) from None
    return mesh, Partition(mesh.size, spec.rules, spec.mesh.expert)
