"""Tiny random checkpoints of Qwen3.5 and its mixture, with the published names. They need no torch."""

from pathlib import Path
from typing import Any

import numpy as np

from tests.checkpoints import DTYPES, EOS_ID, write_files

TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "vocab_size": 320,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
    "eos_token_id": EOS_ID,
}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}


def write_qwen3_5(folder: Path | str, sparse: bool = False, dtype: str = "bfloat16", **changes: Any) -> Path:
    """Write the published form, which wraps the text model and has vision and `mtp` tensors beside it."""
    family, prefix = ("qwen3_5_moe", "Qwen3_5Moe") if sparse else ("qwen3_5", "Qwen3_5")
    text = TEXT | (EXPERTS if sparse else {}) | {"model_type": f"{family}_text", "dtype": dtype} | changes
    config = {
        "model_type": family,
        "architectures": [f"{prefix}ForConditionalGeneration"],
        "text_config": text,
    }
    # As published, these two stay in float32.
    tensors = {
        name: each.astype(np.float32 if name.endswith(("A_log", "attn.norm.weight")) else DTYPES[dtype])
        for name, each in _tensors(text).items()
    }
    return write_files(folder, config, tensors, shards=1)


def _tensors(text: dict[str, Any]) -> dict[str, np.ndarray]:
    random, hidden, model = np.random.default_rng(0), text["hidden_size"], "model.language_model"
    tensors = {"mtp.fc.weight": np.ones((2, 2)), "model.visual.pos_embed.weight": np.ones((2, 2))}

    def draw(name: str, *shape: int, gain: float = 1.0) -> None:
        tensors[name] = random.normal(0, gain / shape[-1] ** 0.5, shape)

    def norm(name: str, size: int, centre: float = 0.0) -> None:
        tensors[f"{name}.weight"] = centre + random.uniform(-0.5, 0.5, size)

    def delta_net(name: str) -> None:
        heads, dim = text["linear_num_value_heads"], text["linear_value_head_dim"]
        channels = 2 * text["linear_num_key_heads"] * text["linear_key_head_dim"] + heads * dim
        for part, rows in {"qkv": channels, "z": heads * dim, "b": heads, "a": heads}.items():
            draw(f"{name}.in_proj_{part}.weight", rows, hidden)
        draw(f"{name}.conv1d.weight", channels, 1, text["linear_conv_kernel_dim"])
        draw(f"{name}.out_proj.weight", hidden, heads * dim)
        norm(f"{name}.norm", dim, centre=1.0)
        # Some heads remember a hundred tokens, so that a lost state changes the answer.
        tensors[f"{name}.A_log"] = random.permutation(np.linspace(-5, 0, heads))
        tensors[f"{name}.dt_bias"] = random.normal(0, 1, heads)

    def attention(name: str) -> None:
        heads, kv_heads, dim = text["num_attention_heads"], text["num_key_value_heads"], text["head_dim"]
        for part, count in {"q": 2 * heads, "k": kv_heads, "v": kv_heads}.items():
            draw(f"{name}.{part}_proj.weight", count * dim, hidden)
        draw(f"{name}.o_proj.weight", hidden, heads * dim, gain=2.0)
        norm(f"{name}.q_norm", dim)
        norm(f"{name}.k_norm", dim)

    def mlp(name: str, width: int) -> None:
        for part, shape in {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}.items():
            draw(f"{name}.{part}_proj.weight", *shape)

    def mixture(name: str) -> None:
        experts, width = text["num_experts"], text["moe_intermediate_size"]
        draw(f"{name}.gate.weight", experts, hidden)
        draw(f"{name}.experts.gate_up_proj", experts, 2 * width, hidden)
        draw(f"{name}.experts.down_proj", experts, hidden, width)
        draw(f"{name}.shared_expert_gate.weight", 1, hidden)
        mlp(f"{name}.shared_expert", text["shared_expert_intermediate_size"])

    for index, kind in enumerate(text["layer_types"]):
        layer = f"{model}.layers.{index}"
        norm(f"{layer}.input_layernorm", hidden)
        norm(f"{layer}.post_attention_layernorm", hidden)
        attention(f"{layer}.self_attn") if kind == "full_attention" else delta_net(f"{layer}.linear_attn")
        mixture(f"{layer}.mlp") if "num_experts" in text else mlp(f"{layer}.mlp", text["intermediate_size"])
    norm(f"{model}.norm", hidden)
    for name in (f"{model}.embed_tokens", "lm_head"):
        draw(f"{name}.weight", text["vocab_size"], hidden, gain=2.0)
    return tensors
