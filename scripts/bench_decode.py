"""Decode speed of one request, beside llama.cpp or transformers on the same weights and the same cores.

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python==0.3.38 gguf
    python scripts/bench_decode.py HuggingFaceTB/SmolLM2-1.7B-Instruct

    pip install -r requirements/reference.txt
    python scripts/bench_decode.py ibm-granite/granite-3.1-1b-a400m-instruct --peer transformers

The engines take turns in one process. Each decodes greedily after the same prompt, and is timed from its
first new token to its last. The peer runs in several settings, and the fastest counts: llama.cpp with and
without flash attention, and transformers in BF16 and float32, with its default experts and its eager ones.
bench_peers.py has more workloads, and tries more settings.
"""

import argparse
import contextlib
import functools
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

from harness.peers.llama_cpp import LlamaCpp
from harness.peers.peer import Lockstep, Session
from harness.peers.transformers import Transformers
from infire_jax import LLM, InfireError
from infire_jax.bench import rounds
from infire_jax.bench.streams import stream_all
from infire_jax.bench.workloads import Runner, Workload
from infire_jax.checkpoint import locate
from infire_jax.text.tokenizer import Tokenizer
from unweight.cpu import cores

PROMPT = "The history of the printing press begins in the fifteenth century, when"


def open_peer(name: str, folder: Path, scratch: Path, threads: int, workload: Workload) -> dict[str, Session]:
    if name == "llama.cpp":
        llama = LlamaCpp(folder, scratch, threads)
        return {
            f"llama.cpp{' flash' * on}": llama.open(workload, {"flash_attention": on, "kv": "f16"})
            for on in (False, True)
        }
    peer, usual = Transformers(folder, threads), {"attention": "sdpa", "cache": "dynamic"}
    return {
        f"transformers {dtype} {experts}": peer.open(workload, usual | {"dtype": dtype, "experts": experts})
        for dtype in ("bfloat16", "float32")
        for experts in peer.experts
    }


def run(arguments: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    folder, scratch = locate(arguments.model), Path(stack.enter_context(tempfile.TemporaryDirectory()))
    prompt = Tokenizer(folder).encode(PROMPT)
    workload = Workload(1, len(prompt), arguments.tokens)
    peers = open_peer(arguments.peer, folder, scratch, arguments.threads, workload)
    runners: dict[str, Runner] = {}
    for weights in ("unweight", "dense")[: 1 + arguments.dense]:
        llm = stack.enter_context(LLM(folder, weights=weights, cpu_threads=arguments.threads))
        runners[weights] = functools.partial(stream_all, llm)
    runners |= {name: Lockstep(session) for name, session in peers.items()}
    prompts = itertools.repeat([prompt])
    replies = rounds.alternate("decode", runners, prompts, arguments.tokens, arguments.rounds)

    speeds = {name: [workload.speed(each) for each in replies[name]] for name in runners}
    best = max(peers, key=lambda name: statistics.median(speeds[name]))
    ratio = rounds.ratio(speeds["unweight"], speeds[best])
    report = {
        "tokens_per_second": {name: rounds.spread(each)["median"] for name, each in speeds.items()},
        f"ratio_to_{arguments.peer.replace('.', '_')}": ratio["median"],
        "ratio_range": [ratio["least"], ratio["most"]],
        "equal_leading_tokens": rounds.equal_leading_tokens(replies["unweight"], replies[best]),
    }
    print(json.dumps(report, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--peer", choices=("llama.cpp", "transformers"), default="llama.cpp")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=cores())
    parser.add_argument("--dense", action="store_true", help="time our own --weights dense too")
    try:
        with contextlib.ExitStack() as stack:
            run(parser.parse_args(), stack)
    except InfireError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
