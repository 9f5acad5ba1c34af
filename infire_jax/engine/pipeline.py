"""Runs steps on the devices: through the list of stages, and then through the sampler. No call waits."""

import dataclasses
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from infire_jax.engine.inputs import Adjustments, Buckets, Draws
from infire_jax.engine.programs import Name, Programs
from infire_jax.layers.attention.paged import Batch
from infire_jax.models import Decoder
from infire_jax.progress import progress


@dataclasses.dataclass
class Stage:
    programs: Programs
    weights: list[Array]
    pools: list[Array]

    @classmethod
    def of(cls, model: Decoder, programs: Programs) -> "Stage":
        return cls(programs, jax.tree.leaves(model), programs.allocate_pools())

    def run(self, name: Name, size: int, *arguments: Any) -> Any:
        if not self.programs.is_compiled(name, size):
            with progress(f"compiling {name}", 1, "program") as bar:
                self.programs.compiled(name, size)
                bar.update()
        return self.programs.compiled(name, size)(*arguments)

    def receive(self, array: Array) -> Array:
        """Bring a replicated array here, from this or another stage."""
        return jax.device_put(array, self.programs.replicated)


class Pipeline:
    def __init__(self, stages: Sequence[Stage], buckets: Buckets) -> None:
        self.stages, self.buckets = stages, buckets
        self._no_tokens = stages[0].receive(np.zeros(buckets.sequences, np.int32))

    def warm_up(self) -> None:
        jobs = [(stage.programs, key) for stage in self.stages for key in stage.programs.keys]
        compilers = ThreadPoolExecutor(min(8, os.cpu_count() or 1), "infire-compile")
        try:
            with progress("compiling", len(jobs), "program") as bar:
                for _ in compilers.map(lambda job: job[0].compiled(*job[1]), jobs):
                    bar.update()
        finally:
            compilers.shutdown(cancel_futures=True)

    def forward(self, ids: np.ndarray, batch: Batch, tokens: Array | None) -> Array:
        """Logits in decode, and hidden states in prefill. `tokens` are those that `ids` refer to."""
        name: Name = "decode" if batch.decode else "prefill"
        x: Any = ids
        for stage in self.stages:
            if stage is self.stages[0]:
                given = (x, batch, self._no_tokens if tokens is None else stage.receive(tokens))
            else:
                given = (stage.receive(x), batch, None)
            # The pools are donated: the old arrays are dead once this returns.
            x, stage.pools = stage.run(name, len(ids), stage.weights, stage.pools, *given)
        return x

    def head(self, hidden: Array, rows: Sequence[int]) -> Array:
        padded = np.pad(np.array(rows, np.int32), (0, self.buckets.for_rows(len(rows)) - len(rows)), "edge")
        return self.stages[-1].run("head", len(padded), self.stages[-1].weights, hidden, padded)

    def sample(self, logits: Array, adjustments: Sequence[Adjustments], draws: Draws) -> Array:
        last, rows = self.stages[-1], len(logits)
        for changes in adjustments:
            logits = last.run("adjust", rows, logits, changes)
        return (
            last.run("sample", rows, logits, draws)
            if draws.temperature.any()
            else last.run("greedy", rows, logits)
        )

    def score(self, logits: Array, tokens: Array | np.ndarray) -> tuple[Array, Array, Array]:
        return self.stages[-1].run("score", len(logits), logits, tokens)
