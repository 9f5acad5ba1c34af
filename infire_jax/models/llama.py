"""The Llama architecture: Llama 2 and 3, SmolLM2 and Mistral, and with small changes Qwen2 and Qwen3."""

import dataclasses

from jaxtyping import Array, Float

from infire_jax.layers.attention.cache import Cache
from infire_jax.layers.attention.layer import Attention, AttentionConfig
from infire_jax.layers.mlp import SwiGLU
from infire_jax.layers.norm import RMSNorm
from infire_jax.layers.rope import Rotation
from infire_jax.models.decoder import Block, ModelConfig
from infire_jax.models.rope_settings import read_rope
from infire_jax.models.settings import Settings
from sharding import Axis, Partition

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
    mlp_bias: bool

    def block(self, layer: int, partition: Partition) -> "LlamaBlock":
        return LlamaBlock(self, layer, partition)


class LlamaBlock(Block):
    def __init__(self, config: LlamaConfig, layer: int, partition: Partition) -> None:
        name, hidden = f"model.layers.{layer}", Axis(config.hidden_size)
        self.attention_norm = RMSNorm(f"{name}.input_layernorm", hidden.size, config.norm_epsilon)
        self.attention = Attention(f"{name}.self_attn", config.attention[layer], hidden, partition)
        self.mlp_norm = RMSNorm(f"{name}.post_attention_layernorm", hidden.size, config.norm_epsilon)
        self.mlp = SwiGLU(f"{name}.mlp", hidden, partition.axis("mlp", config.mlp_size), config.mlp_bias)

    def __call__(
        self, x: Float[Array, "tokens hidden"], rotate: Rotation, cache: Cache
    ) -> tuple[Float[Array, "tokens hidden"], Cache]:
        attended, cache = self.attention(self.attention_norm(x), rotate, cache)
        x = x + attended
        return x + self.mlp(self.mlp_norm(x)), cache


def read_llama(settings: Settings) -> LlamaConfig:
    family = settings.get("model_type")
    settings = Settings({**DEFAULTS[family], **settings.values})
    settings.only("hidden_act", "silu", "swish")
    hidden, heads, layers = map(settings.count, ("hidden_size", "num_attention_heads", "num_hidden_layers"))
    epsilon = settings.positive("rms_norm_eps", 1e-6)
    bias = family in ("llama", "qwen3") and settings.flag("attention_bias")
    attention = AttentionConfig(
        heads=heads,
        kv_heads=settings.count("num_key_value_heads", heads),
        head_dim=settings.count("head_dim", hidden // heads),
        qkv_bias=bias or family == "qwen2",
        out_bias=bias,
        qk_norm_epsilon=epsilon if family == "qwen3" else None,
    )
    if heads % attention.kv_heads:
        raise settings.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    if attention.head_dim % 2:
        raise settings.invalid("head_dim", "even")
    rope, context = read_rope(settings, attention.head_dim, settings.count("max_position_embeddings"))
    return LlamaConfig(
        architecture=family,
        vocab_size=settings.count("vocab_size"),
        hidden_size=hidden,
        layers=layers,
        context=context,
        norm_epsilon=epsilon,
        rope=rope,
        head_name=ModelConfig.embedding_name
        if settings.flag("tie_word_embeddings")
        else ModelConfig.head_name,
        attention=tuple(
            dataclasses.replace(attention, window=window) for window in read_windows(settings, layers)
        ),
        mlp_size=settings.count("intermediate_size"),
        mlp_bias=family == "llama" and settings.flag("mlp_bias"),
    )


def read_windows(settings: Settings, layers: int) -> list[int | None]:
    """Each layer's sliding window. Mistral has one on all layers or none; Qwen chooses by layer."""
    family = settings.get("model_type")
    enabled = family == "mistral" or (family != "llama" and settings.flag("use_sliding_window"))
    window = settings.count("sliding_window") if enabled and settings.get("sliding_window") else None
    first = 0 if family == "mistral" else settings.count("max_window_layers", 28, least=0)
    default = ["sliding_attention" if layer >= first else "full_attention" for layer in range(layers)]
    kinds = settings.get("layer_types", default)
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise settings.invalid("layer_types", f"a list with an entry for each of the {layers} layers")
    if any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise settings.unimplemented("layer_types", "choose from full_attention, sliding_attention")
    return [window if kind == "sliding_attention" else None for kind in kinds]
