"""Streamed completions from the real server on loopback. It needs every package that `infire serve` does."""

import json
import subprocess
import sys
import time
from pathlib import Path

import llguidance  # noqa: F401  # first, since without it the rest may fail in other ways than by absence
import tokenizers

from acceptance.records import Record
from infire_jax.contracts.engine import TokenEngine
from infire_jax.frontend.text_engine import TextEngine
from infire_serve.options import ServerOptions
from infire_serve.server import Server

TOKENS = 128


def measure(engine: TokenEngine, streams: int) -> Record:
    """The callers have a process of their own, so this one's processor time is the server's."""
    if not (file := engine.info.folder / "tokenizer.json").exists():
        write_tokenizer(file, engine.info.vocab_size)
    with Server(ServerOptions(grpc_port=0, http_port=0)) as server:
        server.serve(TextEngine.around(engine))

        def call(tokens: int) -> dict[str, float]:
            script = Path(__file__).with_name("http_callers.py")
            command = [sys.executable, "-P", str(script), f"{server.url}", str(streams), str(tokens)]
            return json.loads(subprocess.check_output(command))

        call(TOKENS // 8)  # compiles the sizes that a step has while callers arrive
        before = time.process_time()
        found = call(TOKENS)
        busy = time.process_time() - before
    return {
        "check": f"{streams} HTTP streams",
        "ok": found["tokens"] == streams * TOKENS,
        "tokens": found["tokens"],
        "tokens_per_s": round(found["tokens"] / found["seconds"]),
        "tokens_per_cpu_s": round(found["tokens"] / busy),
    }


def write_tokenizer(file: Path, vocab_size: int) -> None:
    """A byte-level tokenizer in which every id is a short word, as most are in a real one."""
    words = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *(f"Ġ{n:x}" for n in range(vocab_size))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: place for place, word in enumerate(words[:vocab_size])}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(file))
