"""From a model's name to a `Model`, by the engine's own loader and kernels."""

import contextlib
import functools
import os
from typing import Any

from jax.sharding import Mesh

from infire_jax import loading
from infire_jax.checkpoint import commit_of, locate, open_tensors, read_model_settings, resolve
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
from infire_jax.text.chat_template import read_template_file
from infire_jax.text.tokenizer import Tokenizer
from infire_sharding import Partition, stage_meshes
from unweight.backend import Backend
from unweight.cpu import Cpu


def load_model(model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> Model:
    """Load a model as a Flax NNX module, whose matrices stay compressed.

    Args:
        model: A Hugging Face id, a local Hugging Face folder or a bundle.
        **options: As for `LLM`: `revision`, `lora`, `lora_revision`, `chat_template`, `weights`,
            `kernels`, `tensor_parallel_size`, a `sharding` of one stage, `cpu_threads` and `cpu_devices`.
    """
    if unknown := [name for name in options if name not in STANDALONE_OPTIONS]:
        raise ConfigError(f"load_model has no option {unknown[0]}; it has {', '.join(STANDALONE_OPTIONS)}")
    return Loader(EngineConfig(model=model, **options)).load()


class Loader:
    """Making one finds every fault that can be found before the weights are loaded."""

    def __init__(self, config: EngineConfig) -> None:
        self._config, name = config, os.fspath(config.model)
        mesh, self._partition = _lay_out(config)
        revision = resolve(name, config.revision)
        folder = locate(name, weights=False, revision=revision)
        model = read_config(read_model_settings(folder))
        tokenizer = Tokenizer(folder, read_template_file(config.chat_template))
        stop_ids = tokenizer.stop_ids | read_model_defaults(folder).stop_ids
        self.adapter = None if config.lora is None else read_adapter(config.lora, config.lora_revision)
        self._folder = locate(name, revision=revision)
        with self._tensors() as tensors:
            model = loading.resolve_tying(model, tensors)
            self._bytes = loading.check_tensors(Decoder(model, Partition()), tensors)
            if self.adapter:
                check_fit(self.adapter, name, model, tensors)
            commit = commit_of(revision) if config.revision else None
            self.origin = Origin(name, base.fingerprint(tensors), model, tokenizer, stop_ids, mesh, commit)

    def load(self) -> Model:
        config, mesh, compress = self._config, self.origin.mesh, self._config.weights == "unweight"
        decoder, matmul = (
            Decoder(self.origin.config, self._partition),
            choose_matmul(config, mesh.local_devices),
        )
        with self._tensors() as tensors:
            if type(matmul) is not Backend:  # the engine's start-up check
                dtype = functools.partial(loading.dtype_of, tensors=tensors)
                shapes = loading.abstract_stage(decoder, None, matmul, compress, dtype)
                devices = mesh.local_devices[: 1 if isinstance(matmul, Cpu) else None]
                matmul = settle_matmul(config, matmul, tuple(devices), shapes)
            with progress("encoding" if compress else "loading", self._bytes) as bar:
                model = Model(
                    loading.load_stage(decoder, mesh, matmul, compress, tensors, bar.update), self.origin
                )
        return model.with_factors(dict(self.adapter.factors)) if self.adapter else model

    def _tensors(self) -> contextlib.closing[loading.TextTensors]:
        return contextlib.closing(loading.TextTensors(open_tensors(self._folder)))


def _lay_out(config: EngineConfig) -> tuple[Mesh, Partition]:
    spec = placement.sharding_of(config)
    if spec.mesh is None or spec.mesh.pipeline > 1:
        raise ConfigError(
            "a model outside the engine lies on one [mesh] with no pipeline; use tensor or expert parallelism"
        )
    with placement.as_config_error():
        (mesh,) = stage_meshes(spec.mesh, find_devices(config.cpu_devices))
    return mesh, Partition(mesh.size, spec.rules, spec.mesh.expert)
