"""DeepSeek-V3, which is also the language model of Kimi K2 and K2.5.

Attention is latent. After a few dense layers, each has many small experts, chosen by biased sigmoid scores,
beside a shared one.
"""

import dataclasses

from infire_jax.layers.attention.latent_layer import LatentAttention, LatentConfig
from infire_jax.layers.mixture import Mixture, MixtureConfig
from infire_jax.layers.mlp import SwiGLU
from infire_jax.layers.stored import experts_apart
from infire_jax.models.decoder import ModelConfig, read_decoder
from infire_jax.models.mixture_settings import read_mixture
from infire_jax.models.rope_settings import score_gain
from infire_jax.models.settings import Settings
from infire_sharding import Partition

DEFAULTS = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "rope_interleave": True,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeepseekConfig(ModelConfig):
    attention: LatentConfig
    dense_layers: int  # the first ones
    mlp_size: int
    mixture: MixtureConfig
    shared_experts: int

    def attention_layer(self, name: str, layer: int, partition: Partition) -> LatentAttention:
        return LatentAttention(f"{name}.self_attn", self.attention, self.hidden, partition)

    def feed_forward(self, name: str, layer: int, partition: Partition) -> SwiGLU | Mixture:
        name, hidden, mixture = f"{name}.mlp", self.hidden, self.mixture
        if layer < self.dense_layers:
            return SwiGLU(name, hidden, partition.axis("mlp", self.mlp_size))
        width = partition.axis("mlp", self.shared_experts * mixture.width)
        shared = SwiGLU(f"{name}.shared_experts", hidden, width) if self.shared_experts else None
        return Mixture(
            f"{name}.gate", experts_apart(name, mixture.format), mixture, hidden, partition, shared
        )


def read_deepseek(settings: Settings) -> DeepseekConfig:
    settings = settings.over(DEFAULTS)
    only = {
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
        "attention_bias": False,
    }
    for key, implemented in only.items():
        settings.only(key, implemented)
    plain, rope = settings.count("qk_nope_head_dim", 128), settings.count("qk_rope_head_dim", 64)
    if rope % 2:
        raise settings.invalid("qk_rope_head_dim", "even")
    return DeepseekConfig(
        **read_decoder(settings, rope, settings.flag("rope_interleave")),
        attention=LatentConfig(
            heads=settings.count("num_attention_heads"),
            query_rank=settings.count("q_lora_rank") if settings.get("q_lora_rank") else None,
            rank=settings.count("kv_lora_rank", 512),
            plain_dim=plain,
            rope_dim=rope,
            value_dim=settings.count("v_head_dim", 128),
            scale=(plain + rope) ** -0.5 * score_gain(settings),
        ),
        dense_layers=settings.count("first_k_dense_replace", 3, least=0),
        mlp_size=settings.count("intermediate_size"),
        mixture=read_mixture(
            settings,
            "n_routed_experts",
            "moe_intermediate_size",
            score="sigmoid",
            biased=True,
            groups=settings.count("n_group", 1),
            open_groups=settings.count("topk_group", 1),
            normalised=settings.flag("norm_topk_prob"),
            gain=settings.positive("routed_scaling_factor", 2.5),
        ),
        shared_experts=settings.count("n_shared_experts", 0, least=0),
    )
