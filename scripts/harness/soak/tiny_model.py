"""A random one-layer Llama with a byte tokenizer: so small that a run measures the servers, not the model."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import tokenizers
from safetensors.numpy import save_file

WIDTH, HEADS, VOCABULARY, END = 64, 2, 257, "<|end|>"


def write_tiny_model(folder: Path) -> Path:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 4096,
        "eos_token_id": VOCABULARY - 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
    save_file(_tensors(), folder / "model.safetensors")
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), END]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def _tensors() -> dict[str, np.ndarray]:
    """Attention outweighs the embedding here, so that wrong KV gives wrong tokens."""
    layer, chance = "model.layers.0", np.random.default_rng(0)
    matrices = [f"{layer}.self_attn.{name}_proj" for name in "qkvo"]
    matrices += [f"{layer}.mlp.{name}_proj" for name in ("gate", "up", "down")]
    shapes = dict.fromkeys(matrices, (WIDTH, WIDTH))
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, WIDTH))
    tensors = {name: chance.normal(0, 1.4 / WIDTH**0.5, shape) for name, shape in shapes.items()}
    for name in (f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm", "model.norm"):
        tensors[name] = np.ones(WIDTH)
    return {f"{name}.weight": tensor.astype(ml_dtypes.bfloat16) for name, tensor in tensors.items()}
