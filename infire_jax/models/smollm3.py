"""SmolLM3: the Llama architecture, with no RoPE in every fourth layer."""

import dataclasses

from infire_jax.models.decoder import read_decoder
from infire_jax.models.llama import LlamaConfig, read_heads
from infire_jax.models.settings import Settings

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2_000_000.0,
    "tie_word_embeddings": True,
}


def read_smollm3(settings: Settings) -> LlamaConfig:
    settings = settings.over(DEFAULTS)
    every, layers = settings.count("no_rope_layer_interval", 4), settings.count("num_hidden_layers")
    # Despite its name, this list has a 1 for each layer that uses RoPE.
    rotated = settings.by_layer("no_rope_layers", [(layer + 1) % every > 0 for layer in range(layers)], 1, 0)
    # The switch only chooses the default: where `layer_types` is given, transformers' masks follow it alone.
    sliding = settings.flag("use_sliding_window") and settings.get("sliding_window") is not None
    usual = ["sliding_attention" if sliding and not rope else "full_attention" for rope in rotated]
    kinds = settings.by_layer("layer_types", usual, "full_attention", "sliding_attention")
    heads = read_heads(settings)
    return LlamaConfig(
        **read_decoder(settings, heads.head_dim),
        attention=tuple(
            dataclasses.replace(
                heads,
                rotated=bool(rope),
                window=settings.count("sliding_window") if kind == "sliding_attention" else None,
            )
            for rope, kind in zip(rotated, kinds, strict=True)
        ),
        mlp_size=settings.count("intermediate_size"),
        mlp_bias=settings.flag("mlp_bias"),
    )
