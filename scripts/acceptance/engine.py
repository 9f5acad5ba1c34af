"""The engine end to end on a synthetic model, with compressed and then with dense weights."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from acceptance.checkpoint import write_checkpoint
from acceptance.records import Record
from acceptance.scale import Scale
from infire_jax.contracts.engine import Request, Sampling
from infire_jax.engine.config import EngineConfig
from infire_jax.engine.engine import Engine
from infire_jax.tuning import throughput
from infire_jax.tuning.throughput import Workload
from unweight.backend import Backend

NEW_TOKENS = 8
MOST_WEIGHT_SHARE = 0.765
# The two sum in different orders, so activations round differently. Unrelated logits would differ by about
# their spread, so the mean difference is given as a share of that.
MOST_DIFFERENCE = 0.1


def run(backend: Backend, device: jax.Device, scale: Scale) -> Iterator[Record]:
    workloads = [
        *(Workload("decode", size) for size in scale.sequences),
        Workload("prefill", scale.prompt_tokens),
    ]
    tokens = np.random.default_rng(0).integers(scale.model["vocab_size"], size=scale.prompt_tokens).tolist()
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), scale.model)

        with started(folder, "unweight", backend, scale) as (engine, record):
            memory = engine.info.memory
            share = memory.weight_bytes / memory.dense_weight_bytes
            small = share <= MOST_WEIGHT_SHARE
            yield record | {"ok": record["ok"] and small, "weight_share": round(share, 4)}
            new, compressed = continued(engine, tokens, NEW_TOKENS)
            speeds = {workload: speed(engine, workload) for workload in workloads}
        for workload, each in speeds.items():
            yield {
                "check": f"unweight {workload.phase} at {workload.batch}",
                "ok": True,
                "tokens_per_s": round(each, 1),
            }

        with started(folder, "dense", backend, scale) as (engine, record):
            yield record
            dense = continued(engine, tokens + new, 0)[1]
            for phase, span in (("prefill", slice(-NEW_TOKENS)), ("decode", slice(-NEW_TOKENS, None))):
                difference = float(np.abs(compressed - dense)[span].mean() / dense[:-NEW_TOKENS].std())
                check = f"log-probabilities of {phase} against dense"
                yield {
                    "check": check,
                    "ok": difference <= MOST_DIFFERENCE,
                    "difference": round(difference, 4),
                }
            for workload in workloads:
                each = speed(engine, workload)
                figures = {
                    "tokens_per_s": round(each, 1),
                    "unweight_vs_dense": round(speeds[workload] / each, 3),
                }
                yield {"check": f"dense {workload.phase} at {workload.batch}", "ok": True} | figures


@contextlib.contextmanager
def started(folder: str, weights: str, backend: Backend, scale: Scale) -> Iterator[tuple[Engine, Record]]:
    start = time.monotonic()
    config = EngineConfig(
        folder,
        weights,
        max_model_len=4 * scale.prompt_tokens,
        max_num_seqs=max(scale.sequences),
        max_num_batched_tokens=scale.prompt_tokens,
    )
    with contextlib.closing(Engine(config, backend)) as engine:
        engine.warm_up()
        figures = {"kernels": engine.info.kernels, "seconds": round(time.monotonic() - start, 1)}
        yield (
            engine,
            {"check": f"{weights} engine starts", "ok": engine.info.kernels == backend.name} | figures,
        )


def continued(engine: Engine, prompt: list[int], count: int) -> tuple[list[int], np.ndarray]:
    """`count` greedy tokens, and the log-probabilities of the prompt and of those."""
    sampling = Sampling(count, seed=0, temperature=0, logprobs=0, prompt_logprobs=0)
    events = [event for _, event in throughput.run(engine, [Request("check", tuple(prompt), sampling)])]
    scores = [*(events[0].prompt_scores or ()), *(event.score for event in events)]
    new = [event.token_id for event in events if event.token_id is not None]
    return new, np.array([score.logprob for score in scores if score])


def speed(engine: Engine, workload: Workload) -> float:
    return float(np.median([workload.tokens_per_second(engine) for _ in range(3)]))
