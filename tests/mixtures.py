"""Tiny checkpoints of the mixture-of-experts families, under the tensor names that are published."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from tests.checkpoints import DTYPES, base_config, write_files

YARN = {
    "type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}
LLAMA3 = {"rope_type": "llama3", "factor": 16.0, "original_max_position_embeddings": 64}
LATENT = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 96,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "norm_topk_prob": True,
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
INT4_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4_WEIGHTS}},
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_moe": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "head_dim": 48,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "mlp_only_layers": [0],
    },
    "granitemoe": {
        "architectures": ["GraniteMoeForCausalLM"],
        "intermediate_size": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.125,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "llama4_text": {
        "architectures": ["Llama4ForCausalLM"],
        "num_hidden_layers": 4,
        "head_dim": 32,
        "intermediate_size": 128,
        "intermediate_size_mlp": 256,
        "num_local_experts": 4,
        "num_experts_per_tok": 1,
        "attention_chunk_size": 32,
        "floor_scale": 8,
        "no_rope_layers": [],
        "rope_scaling": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 1.0},
    },
    "deepseek_v3": LATENT | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5},
    "kimi_k2": LATENT
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827, "quantization_config": INT4},
}
# Published within a model that also sees images: its type, its class and one of its other tensors.
WRAPPERS = {
    "llama4_text": ("llama4", "Llama4ForConditionalGeneration", "vision_model.class_embedding"),
    "kimi_k2": ("kimi_k25", "KimiK25ForConditionalGeneration", "vision_tower.patch_embed.proj.weight"),
}


def write_mixture(
    folder: Path,
    family: str,
    dtype: str = "bfloat16",
    published: bool = True,
    shards: int = 2,
    **overrides: Any,
) -> Path:
    """Unless `published`, it is the language model alone, with any INT4 unpacked by the plain formula."""
    config = base_config(family, dtype) | FAMILIES[family] | overrides
    tensors = {
        name: value.astype(np.float32 if name.endswith("correction_bias") else DTYPES[dtype])
        for name, value in Weights(config).all()
    }
    if config.get("quantization_config"):
        for name in [name for name in tensors if ".experts." in name]:
            tensors |= quantise(name, tensors.pop(name), published)
    if not published:
        config.pop("quantization_config", None)
        config["model_type"] = "deepseek_v3" if family == "kimi_k2" else family
    elif family in WRAPPERS:
        kind, architecture, vision = WRAPPERS[family]
        tensors = {f"language_model.{name}": value for name, value in tensors.items()}
        tensors[vision] = np.zeros(4, DTYPES[dtype])
        config = {"model_type": kind, "architectures": [architecture], "text_config": config}
    return write_files(folder, config, tensors, shards)


def quantise(name: str, weight: np.ndarray, packed: bool) -> dict[str, np.ndarray]:
    groups = weight.astype(np.float32).reshape(len(weight), -1, 32)
    scales = (np.abs(groups).max(-1, keepdims=True) / 7.5).astype(ml_dtypes.bfloat16)
    codes = np.clip(np.round(groups / scales.astype(np.float32)), -8, 7)
    if not packed:
        values = (codes * scales.astype(np.float32)).astype(ml_dtypes.bfloat16)
        return {name: values.astype(weight.dtype).reshape(weight.shape)}
    nibbles = (codes + 8).astype(np.uint32).reshape(len(weight), -1, 8) << 4 * np.arange(8, dtype=np.uint32)
    return {
        f"{name}_packed": nibbles.sum(-1, dtype=np.uint32).view(np.int32),
        f"{name}_scale": scales[..., 0],
        f"{name}_shape": np.array(weight.shape, np.int32),
    }


class Weights:
    """With gains as in tests/checkpoints.py, so that any wrong step changes the answer."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config, self.hidden, self.rng = config, config["hidden_size"], np.random.default_rng(0)

    def all(self) -> Iterator[tuple[str, np.ndarray]]:
        config = self.config
        yield self.linear("model.embed_tokens", config["vocab_size"], self.hidden, 2)
        for layer in range(config["num_hidden_layers"]):
            name = f"model.layers.{layer}"
            yield self.norm(f"{name}.input_layernorm", self.hidden)
            yield from (self.latent if "kv_lora_rank" in config else self.attention)(f"{name}.self_attn")
            yield self.norm(f"{name}.post_attention_layernorm", self.hidden)
            yield from getattr(self, config["model_type"])(name, layer)
        yield self.norm("model.norm", self.hidden)
        if not config["tie_word_embeddings"]:
            yield self.linear("lm_head", config["vocab_size"], self.hidden, 2)

    def linear(self, name, outputs, inputs, gain=1.0):
        return f"{name}.weight", self.rng.normal(0, gain / inputs**0.5, (outputs, inputs))

    def norm(self, name, width):
        return f"{name}.weight", self.rng.uniform(0.5, 1.5, width)

    def mlp(self, name, width):
        yield self.linear(f"{name}.gate_proj", width, self.hidden)
        yield self.linear(f"{name}.up_proj", width, self.hidden)
        yield self.linear(f"{name}.down_proj", self.hidden, width)

    def attention(self, name):
        heads, kv_heads = self.config["num_attention_heads"], self.config["num_key_value_heads"]
        dim = self.config.get("head_dim", self.hidden // heads)
        yield self.linear(f"{name}.q_proj", heads * dim, self.hidden, 1.4)
        yield self.linear(f"{name}.k_proj", kv_heads * dim, self.hidden, 1.4)
        yield self.linear(f"{name}.v_proj", kv_heads * dim, self.hidden)
        yield self.linear(f"{name}.o_proj", self.hidden, heads * dim)
        if self.config["model_type"] == "qwen3_moe":
            yield from (self.norm(f"{name}.{part}_norm", dim) for part in "qk")

    def latent(self, name):
        """The latents are small, so that the epsilon of their norms matters."""
        heads, low, rank = (
            self.config[key] for key in ("num_attention_heads", "q_lora_rank", "kv_lora_rank")
        )
        plain, rope, value = (self.config[f"{key}_head_dim"] for key in ("qk_nope", "qk_rope", "v"))
        if low:
            yield self.linear(f"{name}.q_a_proj", low, self.hidden, 0.01)
            yield self.norm(f"{name}.q_a_layernorm", low)
        yield self.linear(f"{name}.q_{'b_' * bool(low)}proj", heads * (plain + rope), low or self.hidden)
        key, down = self.linear(f"{name}.kv_a_proj_with_mqa", rank + rope, self.hidden, 1.4)
        yield key, down * np.repeat([0.01, 1], [rank, rope])[:, None]
        yield self.norm(f"{name}.kv_a_layernorm", rank)
        yield self.linear(f"{name}.kv_b_proj", heads * (plain + value), rank)
        yield self.linear(f"{name}.o_proj", self.hidden, heads * value)

    def routed(self, name, experts):
        yield self.linear(f"{name}.gate", experts, self.hidden)
        for expert in range(experts):
            yield from self.mlp(f"{name}.experts.{expert}", self.config["moe_intermediate_size"])

    def qwen3_moe(self, name, layer):
        if layer in self.config["mlp_only_layers"] or (layer + 1) % self.config.get("decoder_sparse_step", 1):
            return self.mlp(f"{name}.mlp", self.config["intermediate_size"])
        return self.routed(f"{name}.mlp", self.config["num_experts"])

    def deepseek_v3(self, name, layer):
        config, name = self.config, f"{name}.mlp"
        if layer < config["first_k_dense_replace"]:
            yield from self.mlp(name, config["intermediate_size"])
            return
        yield from self.routed(name, config["n_routed_experts"])
        yield f"{name}.gate.e_score_correction_bias", self.rng.normal(0, 0.2, config["n_routed_experts"])
        yield from self.mlp(
            f"{name}.shared_experts", config["n_shared_experts"] * config["moe_intermediate_size"]
        )

    kimi_k2 = deepseek_v3

    def granitemoe(self, name, layer):
        name, hidden = f"{name}.block_sparse_moe", self.hidden
        experts, width = self.config["num_local_experts"], self.config["intermediate_size"]
        yield self.linear(f"{name}.router.layer", experts, hidden)
        yield f"{name}.input_linear.weight", self.rng.normal(0, hidden**-0.5, (experts, 2 * width, hidden))
        yield f"{name}.output_linear.weight", self.rng.normal(0, width**-0.5, (experts, hidden, width))

    def llama4_text(self, name, layer):
        name, hidden = f"{name}.feed_forward", self.hidden
        experts, width = self.config["num_local_experts"], self.config["intermediate_size"]
        if (layer + 1) % self.config.get("interleave_moe_layer_step", 1):
            yield from self.mlp(name, self.config["intermediate_size_mlp"])
            return
        yield self.linear(f"{name}.router", experts, hidden)
        yield f"{name}.experts.gate_up_proj", self.rng.normal(0, hidden**-0.5, (experts, hidden, 2 * width))
        yield f"{name}.experts.down_proj", self.rng.normal(0, width**-0.5, (experts, width, hidden))
        yield from self.mlp(f"{name}.shared_expert", width)
