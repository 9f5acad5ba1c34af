"""Tiny random checkpoints, laid out as on the Hugging Face Hub. Building one needs no torch.

In the tokenizer a byte's id is its value. The special tokens and some merges follow, and the last few
ids of the vocabulary have no text, as in models whose embedding is padded.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import tokenizers
from safetensors.numpy import save_file

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
DTYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}

EOS_ID, BOS_ID, TURN_ID = 256, 257, 258
SPECIAL_TOKENS = ("<|end|>", "<|begin|>", "<|turn|>")
MERGES = (
    "Ġ t,h e,Ġt he,i n,e r,a n,o n,r e,Ġ a,e n,a t,o r,e s,Ġ s,Ġ w,i t,i s,Ġ o,Ġo f,a l,Ġ c,in g,"
    "Ġ b,e d,a r,Ġ f,Ġ p,o u,Ġ m,Ġa n,Ġan d,Ġ in,Ġt o,l l,l e,Ġ d,Ġ h,i c,a s,s t,r o,e t,Ġ is,Ġ l,"
    "Ġ n,o m,Ã ©,ð Ł,â Ģ,Ċ Ċ,Ġ Ġ,u s,us er"
)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|turn|>{{ message['role'] }}\n{{ message['content'] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def write_checkpoint(
    folder: Path | str,
    family: str = "llama",
    dtype: str = "bfloat16",
    shards: int = 1,
    seed: int = 0,
    **config_overrides: Any,
) -> Path:
    """Write a model into `folder`. The tensors follow the overrides: sizes, biases and a tied head."""
    config = _config(family, dtype) | config_overrides
    tensors = _tensors(config, np.random.default_rng(seed))
    return write_files(
        folder, config, {name: each.astype(DTYPES[dtype]) for name, each in tensors.items()}, shards
    )


def write_files(
    folder: Path | str, config: dict[str, Any], tensors: dict[str, np.ndarray], shards: int
) -> Path:
    folder, text = Path(folder), config.get("text_config", config)
    folder.mkdir(parents=True, exist_ok=True)
    _write_tensors(folder, tensors, shards)
    _write_tokenizer(folder, text["vocab_size"])
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"eos_token_id": text["eos_token_id"]})
    return folder


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2), encoding="utf-8")


def edit_json(path: Path, remove: tuple[str, ...] = (), **changes: Any) -> None:
    kept = {key: value for key, value in json.loads(path.read_bytes()).items() if key not in remove}
    write_json(path, kept | changes)


def add_tokens(folder: Path, special: Sequence[str] = (), plain: Sequence[str] = ()) -> None:
    """They take the next of the ids that had no text."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(plain))
    tokenizer.save(str(folder / "tokenizer.json"))


def _config(family: str, dtype: str) -> dict[str, Any]:
    of_family = {
        "llama": {"attention_bias": False, "mlp_bias": False},
        "mistral": {"sliding_window": None},
        "qwen2": {"use_sliding_window": False},
        "qwen3": {"attention_bias": False, "head_dim": 32, "use_sliding_window": False},
    }
    return {"architectures": [ARCHITECTURES[family]], **base_config(family, dtype), **of_family[family]}


def base_config(family: str, dtype: str) -> dict[str, Any]:
    return {
        "model_type": family,
        "torch_dtype": dtype,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 320,
        "max_position_embeddings": 512,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "eos_token_id": EOS_ID,
    }


def _tensors(config: dict[str, Any], rng: np.random.Generator) -> dict[str, np.ndarray]:
    family, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    queries, keys = heads * head_dim, (config["num_key_value_heads"] or heads) * head_dim
    attention_bias = family in ("llama", "qwen3") and config["attention_bias"]
    qkv_bias = attention_bias or family == "qwen2"
    mlp_bias = family == "llama" and config["mlp_bias"]
    tensors = {}

    def linear(name: str, outputs: int, inputs: int, gain: float = 1.0, bias: bool = False) -> None:
        tensors[f"{name}.weight"] = rng.normal(0, gain / inputs**0.5, (outputs, inputs))
        if bias:
            tensors[f"{name}.bias"] = rng.normal(0, 0.3, outputs)

    def norm(name: str, width: int) -> None:
        tensors[f"{name}.weight"] = rng.uniform(0.5, 1.5, width)

    # The gains give attention scores and logits a spread of about 2, so that a wrong position,
    # head or mask changes the answer.
    linear("model.embed_tokens", config["vocab_size"], hidden, gain=2.0)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm", hidden)
        linear(f"{layer}.self_attn.q_proj", queries, hidden, gain=1.4, bias=qkv_bias)
        linear(f"{layer}.self_attn.k_proj", keys, hidden, gain=1.4, bias=qkv_bias)
        linear(f"{layer}.self_attn.v_proj", keys, hidden, bias=qkv_bias)
        linear(f"{layer}.self_attn.o_proj", hidden, queries, bias=attention_bias)
        if family == "qwen3":
            norm(f"{layer}.self_attn.q_norm", head_dim)
            norm(f"{layer}.self_attn.k_norm", head_dim)
        norm(f"{layer}.post_attention_layernorm", hidden)
        linear(f"{layer}.mlp.gate_proj", inner, hidden, bias=mlp_bias)
        linear(f"{layer}.mlp.up_proj", inner, hidden, bias=mlp_bias)
        linear(f"{layer}.mlp.down_proj", hidden, inner, bias=mlp_bias)
    norm("model.norm", hidden)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], hidden, gain=2.0)
    return tensors


def _write_tensors(folder: Path, tensors: dict[str, np.ndarray], shards: int) -> None:
    metadata = {"format": "pt"}
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", metadata)
        return
    weight_map = {}
    for shard in range(shards):
        file, names = f"model-{shard + 1:05}-of-{shards:05}.safetensors", list(tensors)[shard::shards]
        save_file({name: tensors[name] for name in names}, folder / file, metadata)
        weight_map |= dict.fromkeys(names, file)
    total_size = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    write_json(folder / "model.safetensors.index.json", index)


def _byte_alphabet() -> list[str]:
    """GPT-2's printable stand-in for each byte."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = iter(range(0x100, 0x200))
    return [chr(byte if byte in printable else next(others)) for byte in range(256)]


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    special = list(SPECIAL_TOKENS[: max(1, vocab_size - 256)])
    merges = [tuple(merge.split()) for merge in MERGES.split(",")][: max(0, vocab_size - 259)]
    pieces = [*_byte_alphabet(), *special, *("".join(merge) for merge in merges)]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, merges)
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": special[0],
        "chat_template": CHAT_TEMPLATE,
    }
    if len(special) > 1:
        # As in Llama 3, both the tokenizer and the template put a BOS first.
        settings["bos_token"] = bos = special[1]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, BOS_ID)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", settings)
