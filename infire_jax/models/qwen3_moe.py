"""Qwen3-MoE: Qwen3, with a mixture of experts in place of most feed-forward layers."""

import dataclasses

from infire_jax.layers.mixture import Mixture, MixtureConfig
from infire_jax.layers.mlp import SwiGLU
from infire_jax.layers.stored import experts_apart
from infire_jax.models.decoder import read_decoder
from infire_jax.models.llama import LlamaConfig, read_heads
from infire_jax.models.mixture_settings import read_mixture
from infire_jax.models.settings import Settings
from infire_sharding import Partition

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen3MoeConfig(LlamaConfig):
    mixture: MixtureConfig
    sparse_layers: frozenset[int]

    def feed_forward(self, name: str, layer: int, partition: Partition) -> SwiGLU | Mixture:
        if layer not in self.sparse_layers:
            return super().feed_forward(name, layer, partition)
        sources = experts_apart(f"{name}.mlp", self.mixture.format)
        return Mixture(f"{name}.mlp.gate", sources, self.mixture, self.hidden, partition)


def read_qwen3_moe(settings: Settings) -> Qwen3MoeConfig:
    settings = settings.over(DEFAULTS)
    layers, step = settings.count("num_hidden_layers"), settings.count("decoder_sparse_step", 1)
    slides = settings.flag("use_sliding_window") and settings.get("sliding_window")
    attention = dataclasses.replace(
        read_heads(settings),
        qk_norm_epsilon=settings.positive("rms_norm_eps", 1e-6),
        window=settings.count("sliding_window") if slides else None,
    )
    normalised = settings.flag("norm_topk_prob")
    return Qwen3MoeConfig(
        **read_decoder(settings, attention.head_dim),
        attention=(attention,) * layers,
        mlp_size=settings.count("intermediate_size"),
        mixture=read_mixture(settings, "num_experts", "moe_intermediate_size", normalised=normalised),
        sparse_layers=frozenset(range(step - 1, layers, step)) - settings.layers("mlp_only_layers", ()),
    )
