"""Runs steps through the pipeline's stages, and then through the sampler.

Every host launches the same steps in the same order, each on the stages that have a device of its own. Rank 0
sends them the inputs and reads the outputs.
"""

import functools
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from infire_jax.contracts.engine import Span, StageReport
from infire_jax.distributed.group import Hosts
from infire_jax.errors import Unavailable
from infire_jax.progress import progress
from infire_jax.runner.inputs import PADDING, Buckets, batches_of, padded, sampling_batch_of
from infire_jax.runner.masks import Masks
from infire_jax.runner.penalties import Penalties, blank_adjustments
from infire_jax.runner.programs import Duty, Name
from infire_jax.runner.stage import Stage
from infire_jax.runner.step_data import SamplingInput, StepInput, StepOutput
from infire_jax.runner.timeline import Timeline
from infire_jax.scheduler.scheduler import Step
from infire_jax.scheduler.sequence import Row
from unweight.cgroups import cores

STUCK_SECONDS = 2.0  # to wait for a thread that may be in a collective with a lost host


class ModelRunner:
    """A model on one mesh, with its KV cache. It takes steps as host data, and gives their outputs.

    `stages` are this host's, by their place. `ranks` has the hosts of every stage, and `reports` their sizes.
    """

    def __init__(
        self,
        role: Duty,
        stages: Mapping[int, Stage],
        ranks: Sequence[Sequence[int]],
        reports: Sequence[StageReport],
        buckets: Buckets,
        pages: int,
        hosts: Hosts,
    ) -> None:
        self.role, self.stages, self.ranks, self.reports = role, dict(stages), ranks, reports
        self.buckets, self.pages, self.hosts = buckets, pages, hosts
        title = f"{role} stages" if role != "both" else "stages" if len(ranks) > 1 else None
        self.timeline = Timeline(len(ranks), title)
        hosts.subscribe("span", self.timeline.add)
        self._last = len(ranks) - 1
        self._tokens: deque[tuple[int, Array]] = deque(maxlen=len(ranks) + 1)
        self._unsampled: tuple[StepInput, float, Any, Array] | None = None
        self._all_allowed: dict[int, Array] = {}
        no_tokens = np.zeros(buckets.sequences, np.int32)
        self._no_tokens = stages[0].receive(no_tokens) if 0 in stages else None

    @property
    def platform(self) -> str:
        return next(iter(self.stages.values())).programs.mesh.devices.flat[0].platform

    @property
    def feeds_itself(self) -> bool:
        """Whether tokens can go from the last stage to the first without being read."""
        return set(self.ranks[0]) <= set(self.ranks[-1])

    def warm_up(self) -> None:
        jobs = [
            (stage.programs, key)
            for stage in self.stages.values()
            for key in stage.programs.needed(self.role)
        ]
        compilers = ThreadPoolExecutor(min(8, cores()), "infire-compile")
        try:
            with progress("compiling", len(jobs), "program") as bar:
                for _ in compilers.map(lambda job: job[0].compiled(*job[1]), jobs):
                    bar.update()
        finally:
            compilers.shutdown(cancel_futures=True)

    def forward(self, step: Step, ids: np.ndarray, feeds_on: int | None = None) -> None:
        """Launch a step's forward pass. The id `~row` takes that row of the tokens of the step `feeds_on`."""
        self.launch(StepInput(step.number, ids, batches_of(self.buckets, step, len(ids)), feeds_on))

    def sample(
        self,
        rows: Mapping[int, Row],
        penalties: Penalties,
        masks: Masks,
        scored: Sequence[tuple[list[int], np.ndarray]] = (),
        logprobs: bool = False,
    ) -> None:
        """Launch the sampler for the step that was launched last. `rows` are by their place in that step."""
        each, size = list(rows.values()), self.buckets.for_rows(len(rows))
        changes, allowed = penalties.adjustments(each), masks.allowed(each, size)
        self.launch(
            SamplingInput(list(scored), list(rows), changes, sampling_batch_of(each, size), logprobs, allowed)
        )

    def launch(self, inputs: StepInput | SamplingInput) -> None:
        """Run half a step on this host's stages. It waits only where other hosts are involved."""
        if self.hosts.rank == 0:
            self.hosts.broadcast("step", inputs)
        if isinstance(inputs, StepInput):
            self._forward(inputs)
        elif self._last in self.stages:
            self._sample(inputs)

    def read(self) -> StepOutput:
        """Wait for the oldest step that has not been read."""
        return self.hosts.receive(self.ranks[-1][0], "output")

    def extract(
        self, tables: Sequence[Sequence[int]], start: int, stop: int, position: int
    ) -> list[Array | None]:
        """A copy of a block of every layer, with each head once and on every device of its stage.

        A layer has None where the token at `position`, with which decode begins, sees none of the block.
        """
        given = self.buckets.block(tables, start, stop), np.int32(stop - start)
        return [
            layer if spec.first_seen(position) < stop else None
            for stage in self.stages.values()
            for (spec, _), layer in zip(
                stage.programs.blocks, stage.run("extract", 1, stage.pools, *given), strict=True
            )
        ]

    def stage(self, layers: Sequence[Any], stop: int, position: int) -> list[Array]:
        """Bring what `extract` gave onto these devices, and wait for it. Safe from any thread."""
        blocks = [(stage, *each) for stage in self.stages.values() for each in stage.programs.blocks]
        for (_, spec, _), layer in zip(blocks, layers, strict=True):
            if layer is None and spec.first_seen(position) < stop:
                raise Unavailable(f"prefill left out a layer's KV before position {stop}")
        moved = [
            stage.blank(block)
            if layer is None
            else stage.receive(layer.view(block.dtype) if isinstance(layer, np.ndarray) else layer)
            for (stage, _, block), layer in zip(blocks, layers, strict=True)
        ]
        return jax.block_until_ready(moved)

    def insert(self, tables: Sequence[Sequence[int]], start: int, stop: int, staged: Sequence[Array]) -> None:
        layers, given = iter(staged), (self.buckets.block(tables, start, stop), np.int32(stop - start))
        for stage in self.stages.values():
            own = [next(layers) for _ in stage.programs.blocks]
            stage.pools = stage.run("insert", 1, stage.pools, *given, own)

    def close(self) -> None:
        for stage in self.stages.values():
            stage.close(STUCK_SECONDS if self.hosts.count > 1 else None)
        self.stages, self._unsampled = {}, None

    def _forward(self, inputs: StepInput) -> None:
        name: Name = "decode" if inputs.batches[0].decode else "prefill"
        x: Any = inputs.ids
        batches = [self.buckets.widened(table, batch) for table, batch in enumerate(inputs.batches)]
        for index, stage in self.stages.items():
            stage.compiled(name, len(inputs.ids))  # first, so that it does not count as work
            tokens = None
            if index == 0:
                fed = inputs.feeds_on is not None
                tokens = stage.receive(dict(self._tokens)[inputs.feeds_on or 0]) if fed else self._no_tokens
            elif index - 1 in self.stages:
                x = stage.receive(x)
            else:
                x = stage.receive(self.hosts.receive(self.ranks[index - 1][0], f"hidden {index}"))
            launched, given = time.perf_counter(), x if index else tokens
            # The pools are donated: the old arrays are dead once this returns.
            x, stage.pools = stage.run(name, len(inputs.ids), stage.weights, stage.pools, x, batches, tokens)
            if index == self._last:
                self._unsampled = inputs, launched, given, x
            else:
                stage.watch(launched, given, x, functools.partial(self._done, index, inputs, x))

    def _sample(self, sampling: SamplingInput) -> None:
        assert self._unsampled is not None
        inputs, launched, given, output = self._unsampled
        last = self.stages[self._last]

        def head(rows: list[int]) -> Array:
            picked = last.run("pick", len(output), output, padded(rows, self.buckets.sequences, PADDING))
            return last.run("head", self.buckets.for_rows(len(rows)), last.weights, picked)

        def score(logits: Array, tokens: Any) -> list[Array]:
            return list(last.run("score", len(logits), logits, tokens))

        prompt_scores = [score(head(rows), targets) for rows, targets in sampling.scored]
        tokens = scores = None
        if sampling.rows:
            logits = output if inputs.batches[0].decode else head(sampling.rows)
            adjusted = self._adjust(last, logits, sampling)
            if any(sampling.draws.temperature.tolist()):
                tokens = last.run("sample", len(logits), adjusted, sampling.draws)
            else:
                tokens = last.run("greedy", len(logits), adjusted)
            self._tokens.append((inputs.step, tokens))
            scores = score(logits, tokens) if sampling.logprobs else None
        results = tokens, scores, prompt_scores
        last.watch(
            launched, given, (output, results), functools.partial(self._done, self._last, inputs, results)
        )

    def _adjust(self, last: Stage, logits: Array, sampling: SamplingInput) -> Array:
        rows = len(logits)
        if sampling.allowed is not None:
            mask, width = sampling.allowed, last.programs.mask_bytes
            if mask.shape[1] != width:  # a draft model's vocabulary may be padded differently
                mask = np.pad(mask, ((0, 0), (0, width)))[:, :width]
            allowed, calls = last.receive(mask), sampling.adjustments or [blank_adjustments()]
        elif calls := sampling.adjustments:
            if rows not in self._all_allowed:  # kept, so that penalties alone send no mask
                self._all_allowed[rows] = last.receive(last.programs.all_allowed(rows))
            allowed = self._all_allowed[rows]
        for changes in calls:
            logits = last.run("adjust", rows, logits, changes, allowed)
        return logits

    def _done(self, index: int, inputs: StepInput, results: Any, start: float, seconds: float) -> None:
        """Report a stage's finished step, on its thread. Only the first of its hosts does so."""
        hosts = self.hosts
        if hosts.rank != self.ranks[index][0]:
            return
        program = "decode" if inputs.batches[0].decode else "prefill"
        hosts.send(
            0,
            "span",
            Span(self.role, index, inputs.step, program, int(inputs.batches[0].starts[-1]), start, seconds),
        )
        if index == self._last:
            tokens, scores, prompt_scores = jax.tree.map(np.asarray, results)
            hosts.send(0, "output", StepOutput(tokens, scores, prompt_scores, seconds))
            return
        for rank in self.ranks[index + 1]:
            if rank not in self.ranks[index]:
                hosts.send(rank, f"hidden {index + 1}", np.asarray(results))
