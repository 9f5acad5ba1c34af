"""Write a Qwen3.5 of random weights for benchmarks.

    python scripts/random_qwen3_5.py ~/random-qwen3.5
    python scripts/bench_peers.py ~/random-qwen3.5 --against transformers --workloads decode prefill

It has 752 million weights, in 1.5 GB. Its replies mean nothing.
"""

import argparse
import shutil
from pathlib import Path

from acceptance.checkpoint import write_checkpoint
from infire_jax.checkpoint import locate

CONFIG = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # any will do whose ids lie within the vocabulary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=24, help="(default: 24)")
    arguments = parser.parse_args()
    if arguments.layers < 1:
        parser.error("--layers must be at least 1")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    write_checkpoint(arguments.folder, CONFIG | {"num_hidden_layers": arguments.layers})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(locate(TOKENIZER, weights=False) / name, arguments.folder / name)


if __name__ == "__main__":
    main()
