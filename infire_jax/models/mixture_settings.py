"""What every family's config.json says of its experts, under names of its own."""

from typing import Any

from infire_jax.layers.mixture import MixtureConfig
from infire_jax.models.quantization import read_expert_format
from infire_jax.models.settings import Settings


def read_mixture(settings: Settings, experts: str, width: str, **routing: Any) -> MixtureConfig:
    """Read a mixture's settings.

    `experts` and `width` are keys; `num_local_experts` may stand for the first.
    """
    count = settings.count("num_local_experts" if settings.get("num_local_experts") else experts)
    config = MixtureConfig(
        experts=count,
        chosen=settings.count("num_experts_per_tok"),
        width=settings.count(width),
        format=read_expert_format(settings, "hidden_size", width),
        **routing,
    )
    if count % config.groups or (config.groups > 1 and count < 2 * config.groups):
        raise settings.invalid("n_group", f"a divisor of the {count} experts that leaves two in a group")
    if config.open_groups > config.groups:
        raise settings.invalid("topk_group", f"at most the {config.groups} groups")
    if config.chosen > (most := count // config.groups * config.open_groups):
        raise settings.invalid("num_experts_per_tok", f"at most the {most} experts that a token can reach")
    return config
