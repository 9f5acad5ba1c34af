"""Decode speed of one request, beside llama.cpp or transformers on the same weights and the same cores.

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python==0.3.38 gguf
    python scripts/bench_decode.py HuggingFaceTB/SmolLM2-1.7B-Instruct

    pip install -r requirements/reference.txt
    python scripts/bench_decode.py ibm-granite/granite-3.1-1b-a400m-instruct --peer transformers

The engines take turns in one process. Each decodes greedily after the same prompt, and is timed from its
first new token to its last. The peer runs in several settings, and the fastest counts: llama.cpp with and
without flash attention, and transformers in BF16 and float32, with its default experts and its eager ones.
"""

import argparse
import contextlib
import ctypes
import functools
import importlib
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from einops import rearrange

from infire_jax import LLM, SamplingParams
from infire_jax.checkpoint import locate, open_tensors, read_json
from infire_jax.text.tokenizer import Tokenizer
from unweight.cpu import cores

PROMPT = "The history of the printing press begins in the fifteenth century, when"

Decode: TypeAlias = Callable[[list[int], int], Iterator[int]]  # from a prompt, so many tokens


def write_gguf(folder: Path, path: Path) -> None:
    """A Llama checkpoint with plain RoPE. The matrices keep their bits; there is no vocabulary."""
    gguf, config = importlib.import_module("gguf"), read_json(folder / "config.json")
    if config["model_type"] != "llama" or config.get("rope_scaling") or "rope_theta" not in config:
        raise SystemExit("the conversion for llama.cpp takes only Llama checkpoints with a plain rope_theta")
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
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
                raise SystemExit(f"{name} is {tensor.dtype}, but this benchmark compares BF16")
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


class LlamaCpp:
    """Through the C API, so that no Python sampler is charged to it."""

    def __init__(self, path: Path, threads: int) -> None:
        self._api: Any = importlib.import_module("llama_cpp")
        importlib.import_module("llama_cpp._logger").set_verbose(False)
        self._api.llama_backend_init()
        self._model = self._api.llama_model_load_from_file(
            os.fsencode(path), self._api.llama_model_default_params()
        )
        self._vocab = self._api.llama_vocab_n_tokens(self._api.llama_model_get_vocab(self._model))
        self._threads = threads

    def decode(self, prompt: Sequence[int], count: int, flash_attention: bool) -> Iterator[int]:
        api, settings = self._api, self._api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = len(prompt) + count
        settings.n_threads = settings.n_threads_batch = self._threads
        settings.flash_attn_type = int(flash_attention)
        context, ids = api.llama_init_from_model(self._model, settings), list(prompt)
        try:
            for _ in range(count):
                tokens = (ctypes.c_int32 * len(ids))(*ids)
                if status := api.llama_decode(context, api.llama_batch_get_one(tokens, len(ids))):
                    raise RuntimeError(f"llama_decode returned {status}")
                logits = np.ctypeslib.as_array(api.llama_get_logits_ith(context, -1), (self._vocab,))
                ids = [int(logits.argmax())]
                yield ids[0]
        finally:
            api.llama_free(context)


def llama_cpp_peers(folder: Path, scratch: Path, threads: int) -> dict[str, Decode]:
    write_gguf(folder, scratch / "model.gguf")
    os.sync()  # or the disk is written while the engines are timed
    peer = LlamaCpp(scratch / "model.gguf", threads)
    return {
        f"llama.cpp{' flash' * on}": functools.partial(peer.decode, flash_attention=on)
        for on in (False, True)
    }


def transformers_peers(folder: Path, scratch: Path, threads: int) -> dict[str, Decode]:
    """A bare loop over the model, so that `generate` is not charged to it."""
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    torch.set_num_threads(threads)

    def decode(model: Any, experts: str, prompt: list[int], count: int) -> Iterator[int]:
        model.set_experts_implementation(experts)
        cache, ids = transformers.DynamicCache(config=model.config), prompt
        for _ in range(count):
            with torch.inference_mode():
                ids = [int(model(torch.tensor([ids]), cache=cache, logits_to_keep=1).logits.argmax())]
            yield ids[0]

    peers: dict[str, Decode] = {}
    for dtype in ("bfloat16", "float32"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
        for experts in dict.fromkeys([model.config._experts_implementation, "eager"]):
            peers[f"transformers {dtype} {experts}"] = functools.partial(decode, model, experts)
    return peers


PEERS = {"llama.cpp": llama_cpp_peers, "transformers": transformers_peers}


def ours(llm: LLM, prompt: list[int], count: int) -> Iterator[int]:
    for delta in llm.stream(prompt, SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)):
        yield from delta.token_ids


def timed(tokens: Iterator[int]) -> tuple[float, list[int]]:
    ids, times = zip(*((token, time.perf_counter()) for token in tokens), strict=True)
    return (len(ids) - 1) / (times[-1] - times[0]), list(ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--peer", choices=list(PEERS), default="llama.cpp")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=cores())
    parser.add_argument("--dense", action="store_true", help="time our own --weights dense too")
    arguments = parser.parse_args()
    folder, count = locate(arguments.model), arguments.tokens
    prompt = Tokenizer(folder).encode(PROMPT)

    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        peers = PEERS[arguments.peer](folder, Path(scratch), arguments.threads)
        llms = {
            weights: stack.enter_context(LLM(folder, weights=weights, cpu_threads=arguments.threads))
            for weights in ("unweight", "dense")[: 1 + arguments.dense]
        }
        rounds = [
            {name: timed(ours(llm, prompt, tokens)) for name, llm in llms.items()}
            | {name: timed(decode(prompt, tokens)) for name, decode in peers.items()}
            for tokens in [2, *[count] * arguments.rounds]
        ][1:]

    speeds = {name: statistics.median(each[name][0] for each in rounds) for name in rounds[0]}
    best = max(peers, key=speeds.__getitem__)
    ratios = sorted(each["unweight"][0] / each[best][0] for each in rounds)
    same = [a == b for a, b in zip(rounds[0]["unweight"][1], rounds[0][best][1], strict=True)]
    report = {
        "tokens_per_second": {name: round(speed, 2) for name, speed in speeds.items()},
        f"ratio_to_{arguments.peer.replace('.', '_')}": round(statistics.median(ratios), 3),
        "ratio_range": [round(ratios[0], 3), round(ratios[-1], 3)],
        "equal_leading_tokens": [*same, False].index(False),  # the same model, up to rounding
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
