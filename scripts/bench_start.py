"""Seconds from the start of a process to its first token, with the model downloaded and in the page cache.

    pip install -r requirements/reference.txt
    python scripts/bench_start.py warm --model HuggingFaceTB/SmolLM2-1.7B-Instruct
    python scripts/bench_start.py cold

`warm` runs `infire generate` with its compile cache filled, in turns with transformers. `cold` gives each
run an empty compile cache, and also waits for the whole reply.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub.constants import HF_HOME

from infire_jax.bench.rounds import ratio, spread
from infire_jax.checkpoint import locate
from infire_jax.engine.config import DEFAULT_MODEL

PROMPT = "Explain in three sentences why the sky is blue."
TRANSFORMERS = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
chat = [{"role": "user", "content": sys.argv[2]}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
with torch.inference_mode():
    print(tokenizer.decode(model(**inputs, logits_to_keep=1).logits.argmax()), flush=True)
"""


def timed(arguments: list[str | Path], cache: str) -> tuple[float, float, str]:
    """The seconds to the first byte of the output and to its end, and the output."""
    environment = os.environ | {"XDG_CACHE_HOME": cache, "HF_HOME": HF_HOME}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command, start = [sys.executable, *arguments], time.perf_counter()
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment) as child:
            assert child.stdout
            output, first = child.stdout.read(1), time.perf_counter() - start
            output, whole = output + child.stdout.read(), time.perf_counter() - start
        if child.returncode:
            log.seek(0)
            sys.exit(log.read().decode(errors="replace"))
    return first, whole, output.decode(errors="replace").removesuffix("\n")


def generate(folder: Path, *flags: str) -> list[str | Path]:
    return ["-m", "infire_serve.cli", "generate", PROMPT, "--model", folder, *flags]


def warm(folder: Path, rounds: int) -> dict[str, object]:
    commands: dict[str, list[str | Path]] = {
        "infire": generate(folder, "--temperature=0", "--max-tokens=1"),
        "transformers": ["-c", TRANSFORMERS, folder, PROMPT],
    }
    with tempfile.TemporaryDirectory() as cache:
        runs = [{name: timed(each, cache) for name, each in commands.items()} for _ in range(1 + rounds)][1:]
    seconds = {name: [run[name][0] for run in runs] for name in commands}
    return {
        "first_token_seconds": {name: spread(each) for name, each in seconds.items()},
        "ratio": ratio(*seconds.values()),
        "first_token": {name: runs[0][name][2] for name in commands},
    }


def cold(folder: Path, rounds: int) -> dict[str, object]:
    runs = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            runs.append(timed(generate(folder, "--seed=0"), cache))
    first, whole, replies = zip(*runs, strict=True)
    return {"first_token_seconds": spread(first), "whole_seconds": spread(whole), "reply": replies[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cache", choices=("warm", "cold"))
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    measure = warm if arguments.cache == "warm" else cold
    print(json.dumps(measure(locate(arguments.model), arguments.rounds)))


if __name__ == "__main__":
    main()
