"""Qwen3.5 and its successors: Gated DeltaNet in three layers of four, and gated attention in the fourth."""

import dataclasses

from infire_jax.kernels.delta_net.rule import DeltaShape
from infire_jax.layers.attention.layer import Attention, AttentionConfig
from infire_jax.layers.delta_net import DeltaNet
from infire_jax.layers.mixture import Mixture, MixtureConfig
from infire_jax.layers.mlp import SwiGLU
from infire_jax.layers.stored import experts_together
from infire_jax.models.decoder import ModelConfig, read_decoder
from infire_jax.models.llama import read_heads
from infire_jax.models.mixture_settings import read_mixture
from infire_jax.models.settings import Settings
from infire_sharding import Partition

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
MIXTURE_DEFAULTS = DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen35Config(ModelConfig):
    mixers: tuple[AttentionConfig | DeltaShape, ...]  # of each layer
    mlp_size: int  # of the dense layer, or of a mixture's shared expert
    mixture: MixtureConfig | None

    def attention_layer(self, name: str, layer: int, partition: Partition) -> Attention | DeltaNet:
        if isinstance(mixer := self.mixers[layer], DeltaShape):
            return DeltaNet(f"{name}.linear_attn", mixer, self.hidden, partition)
        return Attention(f"{name}.self_attn", mixer, self.hidden, partition)

    def feed_forward(self, name: str, layer: int, partition: Partition) -> SwiGLU | Mixture:
        name, width = f"{name}.mlp", partition.axis("mlp", self.mlp_size)
        if self.mixture is None:
            return SwiGLU(name, self.hidden, width)
        sources = experts_together(name, self.mixture.experts, self.mixture.width, self.hidden_size)
        shared, gate = SwiGLU(f"{name}.shared_expert", self.hidden, width), f"{name}.shared_expert_gate"
        return Mixture(f"{name}.gate", sources, self.mixture, self.hidden, partition, shared, gate)


def read_qwen3_5(settings: Settings) -> Qwen35Config:
    sparse = settings.get("model_type") == "qwen3_5_moe_text"
    settings = settings.over(MIXTURE_DEFAULTS if sparse else DEFAULTS)
    settings.only("attn_output_gate", True)
    epsilon, every = settings.positive("rms_norm_eps", 1e-6), settings.count("full_attention_interval", 4)
    heads = read_heads(settings)
    # For text the three sections of the multimodal RoPE have equal positions, which makes it a plain one.
    decoder = read_decoder(settings, heads.head_dim, partial=0.25)
    rotated = 2 * len(decoder["rope"].frequencies)
    attention = dataclasses.replace(
        heads, qk_norm_epsilon=epsilon, qk_norm_offset=1.0, gated=True, rotated_dim=rotated
    )
    mixers: dict[str, AttentionConfig | DeltaShape] = {
        "linear_attention": read_delta_net(settings, epsilon),
        "full_attention": attention,
    }
    layers = range(decoder["layers"])
    usual = ["linear_attention" if (layer + 1) % every else "full_attention" for layer in layers]
    return Qwen35Config(
        **decoder,
        norm_offset=1.0,
        mixers=tuple(mixers[kind] for kind in settings.by_layer("layer_types", usual, *mixers)),
        mlp_size=settings.count("shared_expert_intermediate_size" if sparse else "intermediate_size"),
        mixture=read_experts(settings) if sparse else None,
    )


def read_delta_net(settings: Settings, epsilon: float) -> DeltaShape:
    settings.only("output_gate_type", "silu", "swish")
    key_heads, heads = settings.count("linear_num_key_heads"), settings.count("linear_num_value_heads")
    if heads % key_heads:
        raise settings.invalid("linear_num_key_heads", f"a divisor of the {heads} value heads")
    return DeltaShape(
        key_heads=key_heads,
        group=heads // key_heads,
        key_dim=settings.count("linear_key_head_dim"),
        value_dim=settings.count("linear_value_head_dim"),
        taps=settings.count("linear_conv_kernel_dim", least=2),
        epsilon=epsilon,
    )


def read_experts(settings: Settings) -> MixtureConfig:
    settings.only("norm_topk_prob", True)
    settings.only("mlp_only_layers", [])
    return read_mixture(settings, "num_experts", "moe_intermediate_size", normalised=True)
