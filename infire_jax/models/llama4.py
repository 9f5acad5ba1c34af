"""Llama 4's language model.

Most layers turn queries and keys by RoPE and attend within fixed chunks. Every fourth has no RoPE and
attends to everything. A token's router score weighs the input of its expert, beside which runs a shared one.
"""

import dataclasses

from infire_jax.layers.attention.layer import AttentionConfig, Temperature
from infire_jax.layers.mixture import Mixture, MixtureConfig
from infire_jax.layers.mlp import SwiGLU
from infire_jax.layers.stored import Together
from infire_jax.models.decoder import read_decoder
from infire_jax.models.llama import LlamaConfig, read_heads
from infire_jax.models.mixture_settings import read_mixture
from infire_jax.models.settings import Settings
from infire_sharding import Partition

DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "attention_chunk_size": 8192,
    "attn_temperature_tuning": True,
    "attn_scale": 0.1,
    "intermediate_size_mlp": 16384,
    "num_local_experts": 16,
    "num_experts_per_tok": 1,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama4Config(LlamaConfig):
    mixture: MixtureConfig
    sparse_layers: frozenset[int]

    def feed_forward(self, name: str, layer: int, partition: Partition) -> SwiGLU | Mixture:
        name, hidden, experts, width = (
            f"{name}.feed_forward",
            self.hidden,
            self.mixture.experts,
            self.mixture.width,
        )
        if layer not in self.sparse_layers:
            return SwiGLU(name, hidden, partition.axis("mlp", self.mlp_size))
        gate_up = Together(f"{name}.experts.gate_up_proj", (experts, hidden.size, 2 * width), transposed=True)
        down = Together(f"{name}.experts.down_proj", (experts, width, hidden.size), transposed=True)
        shared = SwiGLU(f"{name}.shared_expert", hidden, partition.axis("mlp", width))
        return Mixture(f"{name}.router", (gate_up, down), self.mixture, hidden, partition, shared)


def read_llama4(settings: Settings) -> Llama4Config:
    settings = settings.over(DEFAULTS)
    attention, step = read_attention(settings), settings.count("interleave_moe_layer_step", 1)
    return Llama4Config(
        **read_decoder(settings, attention[0].head_dim, interleaved=True),
        attention=attention,
        mlp_size=settings.count("intermediate_size_mlp"),
        mixture=read_mixture(
            settings, "num_local_experts", "intermediate_size", score="sigmoid", weighs_input=True
        ),
        sparse_layers=settings.layers("moe_layers", range(step - 1, len(attention), step)),
    )


def read_attention(settings: Settings) -> tuple[AttentionConfig, ...]:
    every, layers = settings.count("no_rope_layer_interval", 4), settings.count("num_hidden_layers")
    # Despite its name, this list has a 1 for each layer that uses RoPE.
    rotated = settings.by_layer("no_rope_layers", [(layer + 1) % every > 0 for layer in range(layers)], 1, 0)
    chunk = settings.count("attention_chunk_size") if settings.get("attention_chunk_size") else None
    usual = ["chunked_attention" if rope else "full_attention" for rope in rotated]
    kinds = settings.by_layer("layer_types", usual, "chunked_attention", "full_attention")
    epsilon = settings.positive("rms_norm_eps") if settings.flag("use_qk_norm", True) else None
    temperature = None
    if settings.get("attn_temperature_tuning") and settings.get("attn_scale"):  # some configs say 4 for true
        temperature = Temperature(settings.positive("attn_scale"), settings.count("floor_scale", 8192))
    heads = read_heads(settings)
    return tuple(
        dataclasses.replace(
            heads,
            rotated=bool(rope),
            chunk=chunk if kind == "chunked_attention" else None,
            qk_norm_epsilon=epsilon if rope else None,
            qk_norm_learned=False,
            temperature=None if rope else temperature,
        )
        for rope, kind in zip(rotated, kinds, strict=True)
    )
