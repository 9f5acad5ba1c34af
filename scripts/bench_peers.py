"""Speed beside llama.cpp, transformers and our own dense weights, on the same model and the same cores.

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python==0.3.38 gguf
    pip install -r requirements/reference.txt
    python scripts/bench_peers.py HuggingFaceTB/SmolLM2-1.7B-Instruct --cache ~/peers

Workloads: `decode` of one request, the same at a long `context`, `prefill`, and decode of a `batch`.
Short trials find each peer's fastest settings for each. Then the engines take turns in one process, on the
same prompts. A ratio is our speed over the other's, as the median of the rounds' own ratios.
"""

import argparse
import contextlib
import functools
import hashlib
import json
import logging
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness.bandwidth import read_bandwidth
from harness.peers.llama_cpp import LlamaCpp
from harness.peers.peer import Lockstep, Peer, Settings
from harness.peers.transformers import Transformers
from harness.peers.trials import best_settings, describe
from infire_jax import LLM, InfireError
from infire_jax.bench import rounds, workloads
from infire_jax.bench.prose import Prose
from infire_jax.bench.streams import stream_all
from infire_jax.bench.workloads import Runner, Workload
from infire_jax.checkpoint import locate
from infire_jax.text.tokenizer import Tokenizer
from unweight.cpu import cores

OTHERS = ("dense", "llama.cpp", "transformers")


def settings_for(peer: Peer, workload: Workload, prose: Prose, path: Path) -> Settings:
    """A peer's settings: from the file, or else from trials, whose result is added to it."""
    known = json.loads(path.read_text()) if path.exists() else {}
    phase = "prefill" if workload.new_tokens == 1 else "decode"
    if (key := f"{peer.name}, {phase}, {workload.requests} x {workload.prompt_tokens}") not in known:
        known[key] = best_settings(peer, workload, prose)
        path.write_text(json.dumps(known, indent=2))
    return known[key]


def compare(
    name: str, workload: Workload, runners: dict[str, Runner], prose: Prose, count: int
) -> dict[str, Any]:
    replies = rounds.alternate(name, runners, workload.prompts(prose), workload.new_tokens, count)
    speeds = {engine: [workload.speed(each) for each in replies[engine]] for engine in runners}
    others = list(runners)[1:]
    return {
        "tokens_per_second": {engine: rounds.spread(each)["median"] for engine, each in speeds.items()},
        "ratio_to": {other: rounds.ratio(speeds["unweight"], speeds[other]) for other in others},
        "equal_leading_tokens": {
            other: rounds.equal_leading_tokens(replies["unweight"], replies[other]) for other in others
        },
    }


def run(arguments: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    folder, threads = locate(arguments.model), arguments.threads
    every = workloads.standard(
        arguments.tokens, arguments.prompt_tokens, arguments.context, arguments.requests
    )
    chosen = {name: every[name] for name in arguments.workloads}
    cache = arguments.cache or Path(stack.enter_context(tempfile.TemporaryDirectory()))
    scratch = cache / f"{Path(arguments.model).name}-{hashlib.sha256(bytes(folder)).hexdigest()[:8]}"
    scratch.mkdir(parents=True, exist_ok=True)
    prose = Prose(Tokenizer(folder).encode)

    peers: list[Peer] = []
    if "llama.cpp" in arguments.against:
        peers.append(LlamaCpp(folder, scratch, threads))
    if "transformers" in arguments.against:
        peers.append(Transformers(folder, threads))
    path = scratch / f"settings-{threads}-threads.json"
    settings = {
        name: {peer.name: settings_for(peer, workload, prose, path) for peer in peers}
        for name, workload in chosen.items()
    }
    llms = {
        weights: stack.enter_context(
            LLM(folder, weights=weights, cpu_threads=threads, max_num_seqs=arguments.requests)
        )
        for weights in ("unweight", "dense")[: 1 + ("dense" in arguments.against)]
    }
    if "batch" in chosen:  # which programs it needs depends on how its requests happen to arrive
        for llm in llms.values():
            llm.warm_up()

    bandwidth = read_bandwidth(threads)
    limits = {name: round(bandwidth / llm.memory().weight_bytes, 1) for name, llm in llms.items()}
    print(json.dumps({"memory_gb_per_second": round(bandwidth / 1e9, 1), "weights_read_per_second": limits}))
    for name, workload in chosen.items():
        runners: dict[str, Runner] = {key: functools.partial(stream_all, llm) for key, llm in llms.items()}
        with contextlib.ExitStack() as sessions:
            for peer in peers:
                session = peer.open(workload, settings[name][peer.name])
                runners[peer.name] = Lockstep(sessions.enter_context(contextlib.closing(session)))
            report = compare(name, workload, runners, prose, arguments.rounds)
        used = {peer: describe(each) for peer, each in settings[name].items()}
        print(json.dumps({"workload": name, **report, "settings": used}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    names = list(workloads.standard())
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--against", nargs="*", choices=OTHERS, default=OTHERS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=32, help="new ones for each request (default: 32)")
    parser.add_argument("--prompt-tokens", type=int, default=512, help="of prefill (default: 512)")
    parser.add_argument("--context", type=int, default=4000, help="(default: 4000)")
    parser.add_argument("--requests", type=int, default=16, help="in the batch (default: 16)")
    parser.add_argument("--threads", type=int, default=cores())
    parser.add_argument(
        "--cache", type=Path, metavar="FOLDER", help="keeps the GGUF and the trials' winners for later runs"
    )
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.tokens - 1, arguments.prompt_tokens, arguments.context) < 1:
        parser.error("--tokens must be at least 2, and the other counts at least 1")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("infire_jax").setLevel(logging.INFO)
    try:
        with contextlib.ExitStack() as stack:
            run(arguments, stack)
    except InfireError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
