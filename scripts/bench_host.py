"""The host's CPU time for a decode step, alone or in turns with another checkout.

    python scripts/bench_host.py --sequences 1 32 256 --against ../infire-jax-0.1.0

It counts the engine's own threads: planning, inputs, launches, reading tokens back, and handing each to a
sink that does nothing. XLA computes on threads of its own, which are left out, and the model has one small
layer. Each checkout runs in a process of its own, from a folder in which its kernels are built.
"""

import argparse
import contextlib
import importlib
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SKIPPED_STEPS = 4  # after the last prompt, so that only decode is timed
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}


def host_seconds() -> float:
    threads = [each for each in threading.enumerate() if each.name.startswith("infire-") and each.ident]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident or 0)) for each in threads)


def measure(engine: Any, sequences: int, steps: int, temperature: float) -> float:
    """The host's seconds a step, over steps in which every sequence decodes."""
    contract = sys.modules[type(engine.info).__module__]  # wherever this checkout keeps it
    marks: queue.SimpleQueue[float | Exception] = queue.SimpleQueue()
    seen = 0

    def last_sink(event: Any) -> None:
        nonlocal seen
        seen += 1
        if isinstance(event, Exception):
            marks.put(event)
        elif seen in (SKIPPED_STEPS, SKIPPED_STEPS + steps):
            marks.put(host_seconds())

    handles = []
    for index in range(sequences):
        # Lengths differ, so that the sequences do not all begin a page in one step.
        prompt = tuple((index + at) % 512 for at in range(32 + index % 64))
        sampling = contract.Sampling(4096, index, temperature=temperature, top_p=0.9)
        sink = last_sink if index == sequences - 1 else id
        handles.append(engine.submit(contract.Request("", prompt, sampling), sink))
    start = marks.get()
    stop = start if isinstance(start, Exception) else marks.get()
    stats = engine.stats()
    for handle in handles:
        handle.cancel()
    if not (isinstance(start, float) and isinstance(stop, float)):
        sys.exit(f"error: {stop}")
    if stats.running != sequences or stats.preemptions:
        sys.exit("error: not every sequence ran in every step; take fewer --steps")
    return (stop - start) / steps


def work(model: str, most: int) -> None:
    """Measure what each line of the input asks for, with the checkout that `PYTHONPATH` names."""
    config = importlib.import_module("infire_jax.engine.config").EngineConfig(
        model,
        max_num_seqs=most,
        max_num_batched_tokens=2048,
        kv_cache_tokens=1024 * max(most, 8),
        cpu_threads=1,
    )
    with contextlib.closing(importlib.import_module("infire_jax.engine.engine").Engine(config)) as engine:
        for line in sys.stdin:
            print(measure(engine, *json.loads(line)), flush=True)


@contextlib.contextmanager
def worker(checkout: Path, model: str, most: int) -> Iterator[Callable[..., float]]:
    roots = [checkout.resolve() / part for part in ("", "sharding")]
    paths = os.pathsep.join(str(root) for root in roots if not (root / "__init__.py").exists())
    environment = os.environ | {"PYTHONPATH": paths, "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, __file__, "--worker", model, "--sequences", str(most)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True) as child:

        def ask(*arguments: float) -> float:
            assert child.stdin and child.stdout
            with contextlib.suppress(BrokenPipeError):  # the missing reply tells of it
                os.write(child.stdin.fileno(), f"{json.dumps(arguments)}\n".encode())
            if not (reply := child.stdout.readline()):
                sys.exit(f"error: the engine of {checkout} has stopped")
            return float(reply)

        yield ask


def compare(given: argparse.Namespace) -> None:
    from acceptance.checkpoint import write_checkpoint
    from infire_jax.bench.rounds import ratio, spread

    checkouts = {"this": ROOT} | ({"against": given.against} if given.against else {})
    with tempfile.TemporaryDirectory() as model, contextlib.ExitStack() as stack:
        write_checkpoint(Path(model), MODEL)
        most = max(given.sequences)
        workers = {name: stack.enter_context(worker(path, model, most)) for name, path in checkouts.items()}
        for sequences in given.sequences:
            rounds = [
                {name: 1000 * ask(sequences, given.steps, given.temperature) for name, ask in workers.items()}
                for _ in range(1 + given.rounds)
            ][1:]  # the first compiles
            times = {name: [each[name] for each in rounds] for name in workers}
            report = {
                "sequences": sequences,
                "ms_a_step": {name: spread(each) for name, each in times.items()},
            }
            print(
                json.dumps(report | ({"ratio": ratio(*times.values())} if given.against else {})), flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--temperature", type=float, default=0.7, help="0 is greedy")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.against and not (given.against / "infire_jax").is_dir():
        parser.error(f"{given.against} is no checkout of this project")
    if given.worker:
        work(given.worker, max(given.sequences))
    else:
        compare(given)


if __name__ == "__main__":
    main()
