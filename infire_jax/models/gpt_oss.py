"""gpt-oss.

Layers alternate between a short window and full attention, and each head has a learned sink. Every layer has
a mixture of experts with biases and a clamped SwiGLU.
"""

import dataclasses

from infire_jax.layers.mixture import Mixture, MixtureConfig
from infire_jax.layers.mlp import ClampedSwiglu
from infire_jax.layers.stored import Together
from infire_jax.models.decoder import read_decoder
from infire_jax.models.llama import LlamaConfig, read_heads
from infire_jax.models.mixture_settings import read_mixture
from infire_jax.models.settings import Settings
from infire_sharding import Partition

DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "num_experts": 128,
    "num_experts_per_tok": 4,
}
YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GptOssConfig(LlamaConfig):
    mixture: MixtureConfig

    def feed_forward(self, name: str, layer: int, partition: Partition) -> Mixture:
        name, experts, width, hidden = (
            f"{name}.mlp",
            self.mixture.experts,
            self.mixture.width,
            self.hidden_size,
        )
        gate_up = Together(
            f"{name}.experts.gate_up_proj", (experts, hidden, 2 * width), transposed=True, interleaved=True
        )
        down = Together(f"{name}.experts.down_proj", (experts, width, hidden), transposed=True)
        return Mixture(f"{name}.router", (gate_up, down), self.mixture, self.hidden, partition)


def read_gpt_oss(settings: Settings) -> GptOssConfig:
    settings = settings.over(DEFAULTS).filled(rope_parameters=YARN)
    usual = [
        ("sliding_attention", "full_attention")[layer % 2]
        for layer in range(settings.count("num_hidden_layers"))
    ]
    kinds = settings.by_layer("layer_types", usual, "sliding_attention", "full_attention")
    heads = dataclasses.replace(read_heads(settings), sinks=True)
    return GptOssConfig(
        **read_decoder(settings, heads.head_dim),
        attention=tuple(
            heads
            if kind == "full_attention"
            else dataclasses.replace(heads, window=settings.count("sliding_window"))
            for kind in kinds
        ),
        mlp_size=settings.count("intermediate_size"),
        mixture=read_mixture(
            settings,
            "num_experts",
            "intermediate_size",
            normalised=True,  # which is the same as a softmax over the chosen experts alone
            gating=ClampedSwiglu(
                settings.positive("swiglu_alpha", 1.702), settings.positive("swiglu_limit", 7.0)
            ),
            linear_biases=True,
        ),
    )
