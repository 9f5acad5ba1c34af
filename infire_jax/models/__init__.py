"""The model families. They name logical axes, and know nothing of meshes, compression or requests."""

from collections.abc import Callable, Mapping
from typing import Any

from infire_jax.models.decoder import Decoder, ModelConfig
from infire_jax.models.llama import read_llama
from infire_jax.models.settings import Settings

__all__ = ["Decoder", "ModelConfig", "read_config"]

FAMILIES: dict[str, Callable[[Settings], ModelConfig]] = dict.fromkeys(
    ("llama", "mistral", "qwen2", "qwen3"), read_llama
)


def read_config(values: Mapping[str, Any]) -> ModelConfig:
    """The model that a config.json describes. A setting that is not implemented is refused by name."""
    settings = Settings(values)
    if settings.get("model_type") is None:
        raise settings.invalid("model_type", f"one of {', '.join(FAMILIES)}")
    family = settings.only("model_type", *FAMILIES)
    if not all(str(name).endswith("ForCausalLM") for name in settings.get("architectures", [])):
        raise settings.unimplemented("architectures", "only causal language models can be served")
    if settings.get("quantization_config"):
        raise settings.table("quantization_config").unimplemented(
            "quant_method", "use the unquantised checkpoint"
        )
    if settings.get("dual_chunk_attention_config"):
        raise settings.unimplemented(
            "dual_chunk_attention_config", "remove it to run within the trained context"
        )
    return FAMILIES[family](settings)
