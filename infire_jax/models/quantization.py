"""Reads the weight format of routed experts from a `quantization_config`."""

import re
from collections.abc import Callable

from infire_jax.models.settings import Settings
from unweight.formats import DENSE, INT4, WeightFormat

WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": INT4.group}
ADVICE = (
    f"only routed experts may be quantised, in compressed-tensors' symmetric INT4 with groups of {INT4.group}"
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
            raise table.unimplemented("ignore", f"it leaves attention quantised, and {ADVICE}")
    return INT4


QUANT_METHODS: dict[str, Callable[[Settings], WeightFormat]] = {"compressed-tensors": read_compressed_tensors}


def read_expert_format(settings: Settings, hidden: str, width: str) -> WeightFormat:
    """The format of the routed experts in the checkpoint. The keys name the two sizes of an expert."""
    if not settings.get("quantization_config"):
        return DENSE
    table = settings.table("quantization_config")
    if not (read := QUANT_METHODS.get(str(table.get("quant_method")))):
        raise table.unimplemented("quant_method", ADVICE)
    format = read(table)
    for key in (hidden, width):
        if settings.count(key) % format.group:
            raise settings.invalid(key, f"a multiple of {format.name}'s groups of {format.group}")
    return format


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
