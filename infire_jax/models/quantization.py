"""The one quantisation that is implemented: routed experts in compressed-tensors' symmetric INT4."""

import re

from infire_jax.layers.stored import INT4_GROUP
from infire_jax.models.settings import Settings

WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": INT4_GROUP}
ADVICE = (
    f"only routed experts may be quantised, in compressed-tensors' symmetric INT4 with groups of {INT4_GROUP}"
)
AN_ATTENTION_LAYER = "model.layers.0.self_attn.o_proj"


def check_quantization(settings: Settings, int4_experts: bool) -> None:
    """Refuse any other by name. `int4_experts` is whether this family can have even that one."""
    if not settings.get("quantization_config"):
        return
    table = settings.table("quantization_config")
    if not int4_experts:
        raise table.unimplemented("quant_method", "use the unquantised checkpoint")
    require(table, quant_method="compressed-tensors", format="pack-quantized", kv_cache_scheme=None)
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


def has_int4_experts(settings: Settings, hidden: str, width: str) -> bool:
    """For settings that have been checked. The keys name the two sizes of an expert."""
    int4 = bool(settings.get("quantization_config"))
    for key in (hidden, width):
        if int4 and settings.count(key) % INT4_GROUP:
            raise settings.invalid(key, f"a multiple of INT4's groups of {INT4_GROUP}")
    return int4


def require(table: Settings, **wanted: object) -> None:
    for key, value in wanted.items():
        if table.get(key) != value:
            raise table.unimplemented(key, ADVICE)


def names_attention(table: Settings, key: str) -> bool:
    """An entry is a class, a layer's name, or `re:` and a pattern."""
    names = (AN_ATTENTION_LAYER, f"language_model.{AN_ATTENTION_LAYER}")
    try:
        return any(
            re.match(entry[3:], name) if entry.startswith("re:") else entry in ("Linear", name)
            for entry in table.get(key, [])
            for name in names
        )
    except (re.error, AttributeError, TypeError):
        raise table.invalid(key, "a list of names and patterns") from None
