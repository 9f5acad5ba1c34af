"""The dimensions of Llama 4 Scout, Kimi K2.5 and GLM-5.2, as a config.json spells them."""

from tests.mixtures import INT4
from tests.quantised import fp8_config

SCOUT = {
    "model_type": "llama4",
    "text_config": {
        "vocab_size": 202_048,
        "hidden_size": 5120,
        "num_hidden_layers": 48,
        "num_attention_heads": 40,
        "intermediate_size": 8192,
        "max_position_embeddings": 10_485_760,
    },
}
KIMI = {
    "model_type": "kimi_k25",
    "text_config": {
        "vocab_size": 163_840,
        "hidden_size": 7168,
        "num_hidden_layers": 61,
        "num_attention_heads": 64,
        "first_k_dense_replace": 1,
        "intermediate_size": 18_432,
        "n_routed_experts": 384,
        "n_group": 1,
        "topk_group": 1,
        "max_position_embeddings": 262_144,
        "quantization_config": INT4,
    },
}
GLM = {
    "model_type": "glm_moe_dsa",
    "vocab_size": 154_880,
    "hidden_size": 6144,
    "intermediate_size": 12_288,
    "num_attention_heads": 64,
    "num_hidden_layers": 78,
    "indexer_types": ["full"] * 2 + ["full", "shared", "shared", "shared"] * 19,
    "max_position_embeddings": 2**20,
    "quantization_config": fp8_config(),
}


def changed(config, **settings):
    return config | {"text_config": config["text_config"] | settings}
