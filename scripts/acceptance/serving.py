"""A served decode step: its time with each kind of sampling, the host's work, its launches, and HTTP."""

import collections
import contextlib
import dataclasses
import importlib
import queue
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from acceptance.checkpoint import write_checkpoint
from acceptance.records import Record, lacking
from acceptance.scale import Scale
from infire_jax.contracts.engine import Request, Sampling, TokenEngine, TokenEvent
from infire_jax.engine.config import EngineConfig
from infire_jax.engine.engine import Engine
from infire_jax.tuning import throughput
from unweight.backend import Backend

STEPS, UNSTEADY = 40, 4  # in a run, and at each of its ends
TOP_K = 5
MIXES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
    "everything": {"top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1, "logprobs": TOP_K},
}
# The names of XLA's own events in a profile.
EVENTS = {
    "programs": "ParseArguments",
    "graph_launches": "command_buffer::execute",
    "graph_updates": "command_buffer::update",
}


@dataclasses.dataclass
class EvenTokens:
    """A grammar, and its own matcher, that allows every second token."""

    allowed: bytes
    complete: bool = False
    source: str = "even tokens"

    def start(self) -> "EvenTokens":
        return self

    def fork(self) -> "EvenTokens":
        return self

    def advance(self, tokens: Sequence[int]) -> None:
        """Every place in the grammar is the same."""


def run(backend: Backend, device: jax.Device, scale: Scale) -> Iterator[Record]:
    most = max(scale.served)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), scale.model)
        config = EngineConfig(folder, max_model_len=256, max_num_seqs=most, max_num_batched_tokens=most)
        with contextlib.closing(Engine(config, backend)) as engine:
            yield check_sampling(engine, most)
            for sequences in scale.served:
                yield from time_steps(engine, sequences)
            for mix in ("greedy", "top-p"):
                yield count_launches(engine, mix, most, device)
            try:
                streams = importlib.import_module("acceptance.http_streams")
            except ModuleNotFoundError as error:
                yield lacking("HTTP streams", error)
            else:
                yield streams.measure(engine, most)


def request(engine: TokenEngine, mix: str, sequences: int, steps: int) -> Request:
    plain = throughput.request(engine, 1, Sampling(steps, seed=0, n=sequences, **MIXES[mix]))
    return dataclasses.replace(plain, grammar=even_tokens(engine)) if mix == "everything" else plain


def even_tokens(engine: TokenEngine) -> EvenTokens:
    return EvenTokens(b"\x55" * -(-engine.info.vocab_size // 8))


def check_sampling(engine: TokenEngine, sequences: int) -> Record:
    """Top-k must draw from just the tokens that the log-probabilities list, and a mask must hold."""
    sampling = Sampling(STEPS, seed=0, temperature=100, top_k=TOP_K, logprobs=TOP_K, n=sequences)
    events = [event for _, event in throughput.run(engine, [throughput.request(engine, 1, sampling)])]
    scores = [event.score for event in events if event.score]
    # By value, since tokens may tie.
    ranks = {sum(logprob > score.logprob for _, logprob in score.top) for score in scores}
    masked = [
        event.token_id or 0 for _, event in throughput.run(engine, [request(engine, "everything", 1, 8)])
    ]
    wrong = [
        *([f"top-k {TOP_K} drew the ranks {sorted(ranks)}"] if ranks != set(range(TOP_K)) else []),
        *(["a masked token was drawn"] if any(token % 2 for token in masked) else []),
    ]
    return {"check": "top-k and masks", "ok": not wrong} | ({"error": "; ".join(wrong)} if wrong else {})


def time_steps(engine: TokenEngine, sequences: int) -> Iterator[Record]:
    """Sampling's cost is what it adds to a greedy step. The host's work is that of the engine's thread."""
    greedy = 0.0
    for mix in MIXES:
        step_seconds(engine, request(engine, mix, sequences, 3 * UNSTEADY))  # compiles
        step, host = step_seconds(engine, request(engine, mix, sequences, STEPS))
        greedy = greedy or step
        yield {
            "check": f"{mix} step at {sequences}",
            "ok": True,
            "step_ms": round(1e3 * step, 3),
            "host_ms": round(1e3 * host, 3),
            "tokens_per_s": round(sequences / step),
        } | ({} if mix == "greedy" else {"sampling_ms": round(1e3 * (step - greedy), 3)})


def step_seconds(engine: TokenEngine, request: Request) -> tuple[float, float]:
    """A step's median time on the clock, and its mean on the engine's thread, where the sink is called."""
    clocks: list[tuple[float, float]] = []
    ends: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def sink(event: TokenEvent | Exception) -> None:
        if isinstance(event, Exception):
            ends.put(event)
            return
        if event.index == request.sampling.n - 1:  # the last to start
            clocks.append((time.perf_counter(), time.thread_time()))
        if event.finish_reason:
            ends.put(None)

    engine.submit(request, sink)
    for _ in range(request.sampling.n):
        if error := ends.get():
            raise error
    wall, thread = np.diff(clocks[UNSTEADY:-UNSTEADY], axis=0).T
    return float(np.median(wall)), float(thread.mean())


def count_launches(engine: TokenEngine, mix: str, sequences: int, device: jax.Device) -> Record:
    """What one decode step launches: the difference of two profiles, in which prefill cancels."""
    few, many = (profile(engine, request(engine, mix, sequences, steps)) for steps in (STEPS // 2, STEPS))
    counts = {name: round((many[name] - few[name]) / (STEPS // 2), 1) for name in many}
    record = {"check": f"launches of a {mix} step at {sequences}", "ok": True} | counts
    if device.platform != "cpu" and not counts["graph_launches"]:
        return record | {"ok": False, "error": "the profile shows no CUDA graph"}
    return record


def profile(engine: TokenEngine, request: Request) -> dict[str, int]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            throughput.run(engine, [request])
        (file,) = Path(folder).rglob("*.xplane.pb")
        return count_events(jax.profiler.ProfileData.from_file(str(file)))


def count_events(data: Any) -> dict[str, int]:
    names: collections.Counter[str] = collections.Counter()
    on_streams = 0
    for plane in data.planes:
        for line in plane.lines:
            if plane.name.startswith("/host:"):
                names.update(event.name.partition("#")[0] for event in line.events)
            elif line.name.startswith("Stream"):
                on_streams += sum(1 for _ in line.events)
    return {key: names[name] for key, name in EVENTS.items()} | {"kernels_and_copies": on_streams}
