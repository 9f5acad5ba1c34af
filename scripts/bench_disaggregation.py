"""Measures prefill and decode workers against one server, at the client and on loopback. Needs Linux.

    python scripts/bench_disaggregation.py load     # running streams, while long prompts keep arriving
    python scripts/bench_disaggregation.py prefix   # the first token of a prompt whose prefix is cached
    python scripts/bench_disaggregation.py wire     # real KV through the codec

Every setup has the same two cores. "workers" pins a prefill worker to one and a decode worker to the other;
the router and this script run on both. With "workers-direct" the KV does not pass through the router.
"colocated-N" is one server on both, with chunks of N tokens.
"""

import argparse
import contextlib
import itertools
import math
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from harness.servers import launch
from infire_jax import Client, SamplingParams, Unavailable
from infire_jax.bench.prose import Prose
from infire_jax.checkpoint import locate
from infire_jax.text.tokenizer import Tokenizer

SETUPS = ("workers", "workers-direct", "colocated-512", "colocated-128", "colocated-64")
STREAM_PROMPT_TOKENS = 32
REPLY_TOKENS = 16  # to a long prompt


def prose_of(model: str) -> Prose:
    return Prose(Tokenizer(locate(model, weights=False)).encode, seed=0)


@contextlib.contextmanager
def service(setup: str, options: argparse.Namespace) -> Iterator[str]:
    """Run a setup's servers, and yield its address."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, cores)
    serve = ["serve", f"--model={options.model}", f"--max-num-seqs={2 * options.streams}"]
    serve += [f"--max-model-len={max(options.prompt_tokens, options.stream_tokens) + 64}"]
    with contextlib.ExitStack() as stack:
        if setup.startswith("workers"):
            serve += ["--cpu-threads=1", f"--max-num-batched-tokens={options.worker_chunk}"]
            prefill = stack.enter_context(launch(*serve, "--role=prefill", cores=cores[:1]))
            source = [f"--prefill={prefill.address()}"] if setup == "workers-direct" else []
            decode = stack.enter_context(launch(*serve, "--role=decode", *source, cores=cores[-1:]))
            front = launch("route", f"--prefill={prefill.address()}", f"--decode={decode.address()}")
        else:
            front = launch(*serve, f"--max-num-batched-tokens={setup.split('-')[1]}")
        yield stack.enter_context(front).address()


def greedy(tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)


def ask(client: Client, prompt: list[int]) -> tuple[float, list[int], int]:
    """The seconds to the first token, the reply, and the cached tokens."""
    began, deltas = time.perf_counter(), client.stream(prompt, greedy(REPLY_TOKENS))
    first, seconds = next(deltas), time.perf_counter() - began
    every = [first, *deltas]
    assert every[-1].usage
    return seconds, [delta.token_ids[0] for delta in every], every[-1].usage.cached_tokens


def measure_load(client: Client, prose: Prose, options: argparse.Namespace) -> str:
    over = threading.Event()
    running = [threading.Event() for _ in range(options.streams)]

    def stream(prompt: list[int], begun: threading.Event) -> list[list[float]]:
        """When each token came, reply by reply. A stream that ends begins again."""
        replies: list[list[float]] = []
        try:
            while not over.is_set():
                replies.append([])
                for _ in client.stream(prompt, greedy(options.stream_tokens)):
                    replies[-1].append(time.perf_counter())
                    begun.set()
                    if over.is_set():
                        break
        finally:
            begun.set()
        return replies

    def long_prompt(prompt: list[int]) -> float:
        """The seconds to its first token, or infinity if the run ends before."""
        began, seconds = time.perf_counter(), math.inf
        try:
            for _ in client.stream(prompt, greedy(REPLY_TOKENS)):
                seconds = min(seconds, time.perf_counter() - began)
        except Unavailable:
            if not over.is_set():
                raise
        return seconds

    arrivals = np.arange(0, options.seconds, options.interval)
    prompts, asked = [prose.take(options.prompt_tokens) for _ in arrivals], []
    with ThreadPoolExecutor(options.streams + len(prompts)) as threads:
        streams = [threads.submit(stream, prose.take(STREAM_PROMPT_TOKENS), each) for each in running]
        try:
            for each in running:
                each.wait()
            start = time.perf_counter()
            for offset, prompt in zip(arrivals, prompts, strict=True):
                time.sleep(max(0, start + offset - time.perf_counter()))
                asked.append(threads.submit(long_prompt, prompt))
            time.sleep(max(0, start + options.seconds - time.perf_counter()))
        finally:
            over.set()
            wait(streams)  # for the gaps that span the end
            client.close()
    firsts = [seconds for each in asked if (seconds := each.result()) < math.inf]
    replies, end = [reply for each in streams for reply in each.result()], start + options.seconds
    gaps = [b - a for reply in replies for a, b in itertools.pairwise(reply) if b > start and a < end]
    tokens = sum(start <= moment < end for reply in replies for moment in reply)
    p50, p90, p99, most = 1000 * np.percentile(gaps, [50, 90, 99, 100])
    return (
        f"gap p50 {p50:.1f} ms, p90 {p90:.1f} ms, p99 {p99:.1f} ms, max {most:.0f} ms; "
        f"streams {tokens / options.seconds:.1f} tokens/s; "
        f"{len(firsts)} of {len(prompts)} prompts got a first token, after "
        f"{', '.join(f'{seconds:.1f}' for seconds in firsts)} s"
    )


def measure_prefix(client: Client, prose: Prose, options: argparse.Namespace) -> str:
    rounds = []
    ask(client, prose.take(STREAM_PROMPT_TOKENS))
    for _ in range(options.rounds):
        prefix = prose.take(options.prompt_tokens)
        prompt, other = ([*prefix, *prose.take(20)] for _ in range(2))
        rounds.append([ask(client, each) for each in (prompt, other, prompt)])
    cold, shared, again = (statistics.median(each[0] for each in kind) for kind in zip(*rounds, strict=True))
    same = sum(first[1] == last[1] for first, _, last in rounds)
    return (
        f"first token {cold:.3f} s new, {shared:.3f} s with another ending ({cold / shared:.1f}x, "
        f"{rounds[0][1][2]} tokens cached), {again:.3f} s repeated ({cold / again:.1f}x); "
        f"same reply in {same} of {len(rounds)}"
    )


def measure_wire(options: argparse.Namespace) -> None:
    """Time the codec on one thread, with the checksum and protobuf's own work."""
    from infire_jax.contracts.kv_transfer import KVBlock, PrefillJob
    from infire_jax.engine.config import EngineConfig
    from infire_jax.engine.engine import Engine
    from infire_jax.rpc import worker_pb2
    from infire_serve.worker.packing import BlockPacker, block_bytes

    config = EngineConfig(options.model, max_num_seqs=1, max_model_len=options.prompt_tokens)
    with contextlib.closing(Engine(config, role="prefill")) as engine:
        job = PrefillJob("", tuple(prose_of(options.model).take(options.prompt_tokens)), 0)
        blocks = [item for item in engine.prefill(job) if isinstance(item, KVBlock)]
    packer, size = BlockPacker(engine.kv_layout), block_bytes(engine.kv_layout, blocks[-1].stop)

    def timed(function: Callable[[Any], Any], items: list[Any]) -> float:
        def once() -> float:
            began = time.perf_counter()
            for item in items:
                function(item)
            return time.perf_counter() - began

        return statistics.median(once() for _ in range(options.rounds))

    def row(compress: bool) -> tuple[int, float, float]:
        sent = [packer.pack(block, compress).SerializeToString() for block in blocks]
        packing = timed(lambda block: packer.pack(block, compress).SerializeToString(), blocks)
        unpacking = timed(lambda data: packer.unpack(worker_pb2.KVBlock.FromString(data)), sent)
        print(
            f"{'compressed' if compress else 'plain'}: {100 * sum(map(len, sent)) / size:.1f}% of "
            f"{size / 1e6:.1f} MB; packs at {size / packing / 1e6:.0f} MB/s, "
            f"unpacks at {size / unpacking / 1e6:.0f} MB/s"
        )
        return sum(map(len, sent)), packing, unpacking

    (plain, *plain_seconds), (coded, *coded_seconds) = row(False), row(True)
    overlapped = plain / max(coded_seconds)
    in_turn = (plain - coded) / (sum(coded_seconds) - sum(plain_seconds))
    print(
        f"by these figures it pays below {8 * overlapped / 1e9:.1f} Gbit/s where coding overlaps sending, "
        f"and below {8 * in_turn / 1e9:.1f} Gbit/s where it does not"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", nargs="+", choices=("load", "prefix", "wire"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=SETUPS)
    parser.add_argument("--prompt-tokens", type=int, default=2000)
    parser.add_argument("--worker-chunk", type=int, default=512, help="tokens in a worker's prefill step")
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--stream-tokens", type=int, default=8000, help="after which a stream begins again")
    parser.add_argument("--interval", type=float, default=6, help="seconds between long prompts")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--rounds", type=int, default=3, help="of prefix and wire, which report medians")
    options = parser.parse_args()
    served = {"load": measure_load, "prefix": measure_prefix}
    measures = [served[name] for name in options.what if name in served]
    for setup in options.setups if measures else ():
        prose = prose_of(options.model)
        with service(setup, options) as address:
            for measure in measures:
                with Client(address) as client:
                    print(f"{setup}: {measure(client, prose, options)}", flush=True)
    if "wire" in options.what:
        measure_wire(options)


if __name__ == "__main__":
    main()
