"""PEFT's format: adapter_config.json and adapter_model.safetensors."""

import collections
import dataclasses
import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from infire_jax.checkpoint import TensorInfo, locate, read_json, resolve
from infire_jax.checkpoint.files import File
from infire_jax.checkpoint.safetensors import dump_header, read_header
from infire_jax.checkpoint.source import Shard, as_bytes
from infire_jax.errors import CheckpointError
from infire_jax.loading.inventory import some
from infire_jax.loading.text_tensors import own_name
from infire_jax.lora.adapter import Adapter, Factors, scale_of
from infire_jax.models.settings import Settings
from unweight.formats.base import DTYPES

CONFIG, TENSORS, PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
PREFIX = "base_model.model."
FACTOR = re.compile(rf"{re.escape(PREFIX)}(?P<module>.+)\.lora_(?P<part>[AB])\.weight")
FINGERPRINT = "infire_base_fingerprint"  # in the tensors' metadata, since PEFT warns of unknown settings

# Each variant of LoRA has a setting that is empty unless it is used, so any other that is set is refused.
READ = (
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights", "bias"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
)
WITHOUT_EFFECT = (  # the tensors tell what is adapted, and the rest concerns only training or bookkeeping
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("lora_dropout", "eva_config", "velora_config", "qalora_group_size", "megatron_core", "runtime_config"),
    *("auto_mapping", "inference_mode", "peft_version"),
)
# PiSSA, OLoRA, LoftQ and the like change the base weights too.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def read_adapter(source: str | os.PathLike[str], revision: str | None = None) -> Adapter:
    """Read an adapter from a folder or a Hugging Face id."""
    revision = resolve(source, revision)
    folder = locate(source, weights=False, revision=revision)
    if not (folder / CONFIG).is_file():
        raise CheckpointError(f"{source} is not a LoRA adapter in PEFT's format: it has no {CONFIG}")
    settings = Settings(read_json(folder / CONFIG), file=f"{source}/{CONFIG}")
    _check(settings)
    if (folder / PICKLE).exists() and not (folder / TENSORS).exists():
        raise CheckpointError(
            f"{source} has its weights only as a pickle ({PICKLE}), which can run code and is never loaded;"
            " save it again with PEFT's `save_pretrained`"
        )
    path = locate(source, revision=revision) / TENSORS
    metadata, tensors = _read_tensors(path)
    modules = dict.fromkeys(name[len(PREFIX) : -len(".lora_A.weight")] for name in tensors)
    factors = {own_name(module): _factors(path, module, tensors, settings) for module in modules}
    name = settings.get("base_model_name_or_path") or None
    base_revision = str(settings.get("revision") or "") or None
    return Adapter(factors, name, metadata.get(FINGERPRINT), os.fspath(source), base_revision)


def _check(settings: Settings) -> None:
    settings.only("peft_type", "LORA")
    settings.only("task_type", "CAUSAL_LM")
    settings.only("bias", "none")
    if settings.get("init_lora_weights", True) not in PLAIN_STARTS:
        raise settings.unimplemented(
            "init_lora_weights", "it changes the base weights, so convert the adapter to plain LoRA with PEFT"
        )
    if not isinstance(settings.get("base_model_name_or_path", ""), str):
        raise settings.invalid("base_model_name_or_path", "a string")
    for key, value in settings.values.items():
        if value and key not in (*READ, *WITHOUT_EFFECT):
            raise settings.unimplemented(key, "only plain LoRA is, so merge this adapter with PEFT instead")


def _read_tensors(path: Path) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    with File(path) as file:
        header, tensors = read_header(file), {}
        if others := [name for name in header.infos if not FACTOR.fullmatch(name)]:
            raise CheckpointError(
                f"{path} has the tensor {some(others)}, which is not implemented;"
                " only the lora_A and lora_B of linear layers are"
            )
        if not header.infos:
            raise CheckpointError(f"{path} has no tensors")
        for name, info in header.infos.items():
            if info.dtype not in DTYPES or len(info.shape) != 2 or 0 in info.shape:
                raise CheckpointError(
                    f"{path}: {name} is {info.declared[0]} {info.shape}, not a matrix of F32, BF16 or F16"
                )
            stored = file.read(header.offsets[name], info.nbytes).view(info.dtype)
            tensors[name] = stored.reshape(info.shape).astype(np.float32)
            if not np.isfinite(tensors[name]).all():
                raise CheckpointError(f"{path}: {name} holds NaN or infinity")
    return header.metadata or {}, tensors


def _factors(path: Path, module: str, tensors: Mapping[str, np.ndarray], settings: Settings) -> Factors:
    names = [f"{PREFIX}{module}.lora_{part}.weight" for part in "AB"]
    if missing := [name for name in names if name not in tensors]:
        raise CheckpointError(f"{path} lacks the tensor {missing[0]}")
    a, b = (tensors[name] for name in names)
    ranks, key = _setting_for(module, settings, "rank_pattern", "r")
    alphas, alpha_key = _setting_for(module, settings, "alpha_pattern", "lora_alpha")
    rank, alpha = ranks.count(key, 8), alphas.positive(alpha_key, 8)  # PEFT's defaults
    if not rank == len(a) == b.shape[1]:
        raise CheckpointError(
            f"{path}: the factors of {module} are {a.shape} and {b.shape}, but {CONFIG} gives the rank {rank}"
        )
    return Factors(a, b, scale_of(alpha, rank, settings.flag("use_rslora")))


def _setting_for(module: str, settings: Settings, patterns: str, default: str) -> tuple[Settings, str]:
    """Where a module's value stands: under the first pattern that matches the end of its name, as in PEFT."""
    table = settings.table(patterns)
    for pattern in table.values:
        try:
            if re.match(rf"(.*\.)?({pattern})$", module):
                return table, pattern
        except re.error:
            raise settings.invalid(patterns, "an object whose keys are regular expressions") from None
    return settings, default


def write_adapter(
    folder: str | os.PathLike[str], adapter: Adapter, every_name: Collection[str], root: str = "model"
) -> None:
    """Write an adapter. `every_name` are the base's tensors, which tell how briefly to name the targets.

    `root` is the language model's name in transformers. Under any other, PEFT would find no factor.
    """
    if root != "model":
        factors = {root + name.removeprefix("model"): each for name, each in adapter.factors.items()}
        adapter = dataclasses.replace(adapter, factors=factors)
    tensors = {
        f"{PREFIX}{name}.lora_{part}.weight": np.ascontiguousarray(matrix, np.float32)
        for name, each in sorted(adapter.factors.items())
        for part, matrix in (("A", each.a), ("B", each.b))
    }
    metadata = {"format": "pt", FINGERPRINT: adapter.base_fingerprint or ""}
    infos = {name: TensorInfo(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    header = dump_header(Shard(TENSORS, metadata, tuple(tensors)), infos)
    settings = _config(adapter, every_name)
    if root != "model":  # a short name would match the projections of a vision tower too
        settings["target_modules"] = sorted(adapter.factors)
    config = json.dumps(settings, indent=2) + "\n"
    files: dict[str, list[Any]] = {
        TENSORS: [header, *(as_bytes(each).data for each in tensors.values())],
        CONFIG: [config.encode()],
    }
    folder = Path(folder).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, pieces in files.items():  # a full disk must not cost the adapter that is there
            with (folder / f".{name}.partial").open("wb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
        for name in files:
            (folder / f".{name}.partial").replace(folder / name)
    except OSError as error:
        raise CheckpointError(f"cannot write the adapter to {folder}: {error.strerror}") from error


def _config(adapter: Adapter, every_name: Collection[str]) -> dict[str, Any]:
    """The values of adapter_config.json. rsLoRA's scale is written as the alpha that gives the same."""
    sizes = {
        name: (each.rank, _tidy(each.scale * each.rank)) for name, each in sorted(adapter.factors.items())
    }
    ((rank, alpha), _), *_ = collections.Counter(sizes.values()).most_common()
    unadapted = {
        part for name in every_name if name.removesuffix(".weight") not in sizes for part in name.split(".")
    }
    short = {name: name.rpartition(".")[2] for name in sizes}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base_name,
        **({"revision": adapter.base_revision} if adapter.base_revision else {}),
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted({name if last in unadapted else last for name, last in short.items()}),
        "rank_pattern": {name: own for name, (own, _) in sizes.items() if own != rank},
        "alpha_pattern": {name: own for name, (_, own) in sizes.items() if own != alpha},
    }


def _tidy(alpha: float) -> float:
    return round(alpha) if abs(alpha - round(alpha)) < 1e-12 * alpha else alpha
