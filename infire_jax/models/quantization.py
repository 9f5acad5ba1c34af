"""Reads the formats of a checkpoint's matrices from its `quantization_config`."""

import dataclasses
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from infire_jax.layers.storage import Storage, from_start
from infire_jax.models.decoder import ModelConfig
from infire_jax.models.settings import Settings
from infire_sharding import Partition
from unweight.formats import DENSE, INT4, Fp8, Mxfp4, WeightFormat

WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": INT4.group}
ADVICE = (
    "block-scaled FP8 is, and for routed experts alone MXFP4 and compressed-tensors' symmetric INT4"
    f" with groups of {INT4.group}"
)
AN_ATTENTION_LAYER = "model.layers.0.self_attn.o_proj"


def read_compressed_tensors(table: Settings) -> WeightFormat:
    """The format that a compressed-tensors config describes. Any but symmetric INT4 is refused by name."""
    require(table, format="pack-quantized", kv_cache_scheme=None)
    for key in ("transform_config", "sparsity_config"):
        if table.get(key):
            raise table.unimplemented(key, ADVICE)
    groups = table.table("config_groups")
    if not groups.values:
        raise table.invalid("config_groups", "an object that describes the quantised layers")
    for group in map(groups.table, groups.values):
        require(group, input_activations=None, output_activations=None)
        require(group.table("weights"), **WEIGHTS)
        if group.table("weights").get("actorder") in ("group", "dynamic", True):  # these reorder the columns
            raise group.table("weights").unimplemented("actorder", ADVICE)
        if names_attention(group, "targets") and not names_attention(table, "ignore"):
            raise table.unimplemented("ignore", f"it leaves attention quantised; {ADVICE}")
    return INT4


def read_fp8(table: Settings, dtype: np.dtype) -> Storage:
    """Block-scaled E4M3. Activations are never quantised here, so static scales for them are refused."""
    table = table.over({"weight_block_size": [128, 128]})
    table.only("fmt", "e4m3")
    table.only("activation_scheme", "dynamic")
    table.only("scale_fmt", "float", "ue8m0")
    table.only("expert_dtype", "fp8")
    if table.get("modules_to_convert"):
        raise table.unimplemented("modules_to_convert", "an embedding needs a scale for each block")
    block = table.get("weight_block_size")
    if (
        not isinstance(block, list)
        or [type(side) is int and 0 < side < 2**31 for side in block] != [True] * 2
    ):
        raise table.invalid("weight_block_size", "the rows and columns of a block, such as [128, 128]")
    return Storage(Fp8(dtype, (block[0], block[1]), (block[0], block[1])), read_skipped(table))


def read_mxfp4(table: Settings, dtype: np.dtype) -> Storage:
    return Storage(Mxfp4(dtype), read_skipped(table), experts_only=True)


def read_skipped(table: Settings) -> tuple[str, ...]:
    key = "modules_to_not_convert" if table.get("modules_to_not_convert") else "ignored_layers"
    try:
        if isinstance(patterns := table.get(key, []), list) and from_start(tuple(patterns)):
            return tuple(patterns)
    except (re.error, TypeError):
        pass
    raise table.invalid(key, "a list of names and patterns")


# The methods that `Storage` applies to any family's matrices, and those that a family gives its experts.
STORAGES: dict[str, Callable[[Settings, np.dtype], Storage]] = {"fp8": read_fp8, "mxfp4": read_mxfp4}
QUANT_METHODS: dict[str, Callable[[Settings], WeightFormat]] = {"compressed-tensors": read_compressed_tensors}


def read_dtype(settings: Settings) -> np.dtype:
    """The dtype that config.json gives the weights."""
    key = "dtype" if settings.get("dtype") else "torch_dtype"
    return jnp.dtype(settings.only(key, "bfloat16", "float16", "float32"))


def with_quantization(config: ModelConfig, settings: Settings) -> ModelConfig:
    """The config with its `storage`. A method that is not implemented for this model is refused by name."""
    if not settings.get("quantization_config"):
        return config
    table = settings.table("quantization_config")
    if read := STORAGES.get(str(table.get("quant_method"))):
        config = dataclasses.replace(config, storage=read(table, read_dtype(settings)))
        if not config.storage.experts_only:
            return config
    for layer in reversed(range(config.layers)):
        config.storage.assign(block := config.block(layer, Partition()))
        if any(stored.format != DENSE for stored in jax.tree.leaves(block)):
            return config
    raise table.unimplemented("quant_method", f"use the unquantised checkpoint; {ADVICE}")


def read_expert_format(settings: Settings, hidden: str, width: str) -> WeightFormat:
    """The format that a family gives its routed experts. The keys name the two sizes of an expert."""
    if not settings.get("quantization_config"):
        return DENSE
    table = settings.table("quantization_config")
    if (method := str(table.get("quant_method"))) in QUANT_METHODS:
        format = given = QUANT_METHODS[method](table)
    elif method in STORAGES:
        storage, given = STORAGES[method](table, read_dtype(settings)), DENSE
        format = storage.format if storage.experts_only else DENSE
    else:
        raise table.unimplemented("quant_method", ADVICE)
    for key in (hidden, width):
        if settings.count(key) % format.group:
            raise settings.invalid(key, f"a multiple of {format.name}'s groups of {format.group}")
    return given


def require(table: Settings, **wanted: object) -> None:
    for key, value in wanted.items():
        if table.get(key) != value:
            raise table.unimplemented(key, ADVICE)


def names_attention(table: Settings, key: str) -> bool:
    """Whether a list names attention. An entry is a class, a layer's name, or `re:` and a pattern."""
    names = (AN_ATTENTION_LAYER, f"language_model.{AN_ATTENTION_LAYER}")
    try:
        return any(
            re.match(entry[3:], name) if entry.startswith("re:") else entry in ("Linear", name)
            for entry in table.get(key, [])
            for name in names
        )
    except (re.error, AttributeError, TypeError):
        raise table.invalid(key, "a list of names and patterns") from None
