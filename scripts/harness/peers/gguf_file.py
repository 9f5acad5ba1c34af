"""Writes a checkpoint in llama.cpp's format."""

import contextlib
from pathlib import Path

import numpy as np
from einops import rearrange

from harness.peers.peer import library
from infire_jax.checkpoint import open_tensors, read_json
from infire_jax.errors import ConfigError


def write_gguf(folder: Path, path: Path) -> None:
    """Write a Llama or SmolLM3 with plain RoPE. The matrices keep their bits; there is no vocabulary."""
    gguf, config = library("gguf"), read_json(folder / "config.json")
    family = config["model_type"]  # llama.cpp's names are the same, and so are the two families' tensors
    if family not in ("llama", "smollm3") or config.get("rope_scaling") or "rope_theta" not in config:
        raise ConfigError("the conversion for llama.cpp takes only Llama and SmolLM3 with a plain rope_theta")
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, family, use_temp_file=True)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    with contextlib.closing(open_tensors(folder)) as tensors:
        for name in tensors.infos:
            tensor, theirs = tensors.read(name), names.get_name(name, try_suffixes=(".weight",))
            if tensor.dtype.name != "bfloat16":
                raise ConfigError(f"{name} is {tensor.dtype}, but this benchmark compares BF16")
            if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves
                tensor = rearrange(tensor, "(h two d) c -> (h d two) c", two=2, d=head_dim // 2)
            if tensor.ndim == 1:
                writer.add_tensor(theirs, tensor.astype(np.float32))
            else:
                writer.add_tensor(theirs, tensor.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
