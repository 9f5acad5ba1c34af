"""One step on its way: launched in two halves, and read later."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from infire_jax.engine.contract import Score
from infire_jax.engine.inputs import draws_of, forward_inputs
from infire_jax.engine.penalties import Penalties
from infire_jax.engine.pipeline import Pipeline
from infire_jax.engine.scheduler import Step
from infire_jax.engine.sequence import Sequence


class Flight:
    def __init__(self, pipeline: Pipeline, step: Step, oldest: "Flight | None") -> None:
        """Launch the forward pass. It may feed on the tokens of the oldest step before they are read."""
        self.pipeline, self.step = pipeline, step
        self.finals = [chunk for chunk in step.chunks if chunk.final]
        ids, batch = forward_inputs(pipeline.buckets, step, oldest.finals if oldest else ())
        self.feeds_on_oldest = bool((ids < 0).any())
        self._output = pipeline.forward(
            ids, batch, oldest.tokens if oldest and self.feeds_on_oldest else None
        )
        self.tokens: Array | None = None
        self._scores: Any = None
        self._prompt_scores: list[tuple[tuple[Sequence, ...], Any]] = []

    def sample(self, penalties: Penalties) -> None:
        """Launch the sampler, once the earlier tokens of this step's sequences have been read."""
        pipeline, output, chunks = self.pipeline, self._output, self.step.chunks
        ends = list(itertools.accumulate(len(chunk.positions) for chunk in chunks))
        self._score_prompts(ends)
        if self.finals:
            rows = [end - 1 for end, chunk in zip(ends, chunks, strict=True) if chunk.final]
            logits = output if self.step.decode else pipeline.head(output, rows)
            sequences = [chunk.sequence for chunk in self.finals]
            self.tokens = pipeline.sample(
                logits, penalties.adjustments(sequences), draws_of(self.finals, len(logits))
            )
            if any(sequence.sampling.logprobs is not None for sequence in sequences):
                self._scores = pipeline.score(logits, self.tokens)
            self._output = self.tokens

    def read(self) -> Iterator[tuple[Sequence, int, Score | None]]:
        """Wait for the step, and yield the new token of each sequence that got one."""
        jax.block_until_ready(self._output)
        for sequences, scores in self._prompt_scores:
            scores = jax.device_get(scores)
            for row, sequence in enumerate(sequences):
                sequence.prompt_scores.append(score_of(scores, row, sequence.sampling.prompt_logprobs or 0))
        tokens, scores = jax.device_get((self.tokens, self._scores))
        for row, chunk in enumerate(self.finals):
            top = chunk.sequence.sampling.logprobs
            yield chunk.sequence, int(tokens[row]), None if top is None else score_of(scores, row, top)

    def _score_prompts(self, ends: list[int]) -> None:
        """In blocks no larger than a decode step, so that the logits of a whole chunk never exist."""
        entries = [
            (chunk.sequence, end - chunk.positions.stop + position, chunk.sequence.tokens[position + 1])
            for end, chunk in zip(ends, self.step.chunks, strict=True)
            for position in chunk.scored
        ]
        block = self.pipeline.buckets.sequences
        for start in range(0, len(entries), block):
            sequences, rows, targets = zip(*entries[start : start + block], strict=True)
            logits = self.pipeline.head(self._output, rows)
            padded = np.pad(np.array(targets, np.int32), (0, block - len(targets)))
            self._prompt_scores.append((sequences, self.pipeline.score(logits, padded)))


def score_of(scores: tuple[np.ndarray, ...], row: int, top: int) -> Score:
    chosen, ids, logprobs = scores
    return Score(
        float(chosen[row]), tuple(zip(ids[row, :top].tolist(), logprobs[row, :top].tolist(), strict=True))
    )
