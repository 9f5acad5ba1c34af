"""The Llama architecture: Llama 2 and 3, SmolLM2 and Mistral, and with small changes Qwen2 and Qwen3."""

import dataclasses

from infire_jax.layers.attention.layer import Attention, AttentionConfig
from infire_jax.layers.mixture import Mixture
from infire_jax.layers.mlp import SwiGLU
from infire_jax.models.decoder import ModelConfig, read_decoder
from infire_jax.models.settings import Settings
from infire_sharding import Partition

# What transformers assumes of each family where config.json is silent.
DEFAULTS = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "head_dim": 128,
    },
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig(ModelConfig):
    attention: tuple[AttentionConfig, ...]  # of each layer
    mlp_size: int
    mlp_bias: bool = False

    def attention_layer(self, name: str, layer: int, partition: Partition) -> Attention:
        return Attention(f"{name}.self_attn", self.attention[layer], self.hidden, partition)

    def feed_forward(self, name: str, layer: int, partition: Partition) -> SwiGLU | Mixture:
        return SwiGLU(f"{name}.mlp", self.hidden, partition.axis("mlp", self.mlp_size), self.mlp_bias)


def read_llama(settings: Settings) -> LlamaConfig:
    family = settings.get("model_type")
    settings = settings.over(DEFAULTS[family])
    bias = family in ("llama", "qwen3") and settings.flag("attention_bias")
    attention = dataclasses.replace(
        read_heads(settings),
        qkv_bias=bias or family == "qwen2",
        out_bias=bias,
        qk_norm_epsilon=settings.positive("rms_norm_eps", 1e-6) if family == "qwen3" else None,
    )
    windows = read_windows(settings, settings.count("num_hidden_layers"))
    return LlamaConfig(
        **read_decoder(settings, attention.head_dim),
        attention=tuple(dataclasses.replace(attention, window=window) for window in windows),
        mlp_size=settings.count("intermediate_size"),
        mlp_bias=family == "llama" and settings.flag("mlp_bias"),
    )


def read_heads(settings: Settings) -> AttentionConfig:
    hidden, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    kv_heads, head_dim = (
        settings.count("num_key_value_heads", heads),
        settings.count("head_dim", hidden // heads),
    )
    if heads % kv_heads:
        raise settings.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    if head_dim % 2:
        raise settings.invalid("head_dim", "even")
    bias = settings.flag("attention_bias")
    return AttentionConfig(heads, kv_heads, head_dim, qkv_bias=bias, out_bias=bias)


def read_windows(settings: Settings, layers: int) -> list[int | None]:
    """Each layer's sliding window. Mistral has one on all layers or none; Qwen chooses by layer."""
    family = settings.get("model_type")
    enabled = family == "mistral" or (family != "llama" and settings.flag("use_sliding_window"))
    window = settings.count("sliding_window") if enabled and settings.get("sliding_window") else None
    first = 0 if family == "mistral" else settings.count("max_window_layers", 28, least=0)
    default = ["sliding_attention" if layer >= first else "full_attention" for layer in range(layers)]
    kinds = settings.by_layer("layer_types", default, "full_attention", "sliding_attention")
    return [window if kind == "sliding_attention" else None for kind in kinds]
