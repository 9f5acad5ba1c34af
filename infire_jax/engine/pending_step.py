"""`PendingStep`: a step that has been launched, in two halves, and is read later."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from infire_jax.contracts.engine import Score
from infire_jax.runner.inputs import ids_of, padded
from infire_jax.runner.masks import Masks
from infire_jax.runner.model_runner import ModelRunner
from infire_jax.runner.penalties import Penalties
from infire_jax.runner.step_data import Scores, StepOutput
from infire_jax.scheduler.scheduler import Chunk, Step
from infire_jax.scheduler.sequence import Row, Sequence


class PendingStep:
    def __init__(self, runner: ModelRunner, step: Step, oldest: "PendingStep | None") -> None:
        """Launch the forward pass. It may feed on the tokens of the oldest step before they are read."""
        self.runner, self.step = runner, step
        self.finals = [chunk for chunk in step.chunks if chunk.final]
        self._rows: list[Row] = []
        self._first_rows: dict[Sequence, int] = {}
        for chunk in self.finals:
            self._first_rows[chunk.sequence] = len(self._rows)
            self._rows += [Row(chunk.sequence, chunk.drafts[:end]) for end in range(1 + len(chunk.drafts))]
        self._scored: list[tuple[Sequence, ...]] = []
        ids = ids_of(runner.buckets, step, oldest._first_rows if oldest else {})
        self.feeds_on_oldest, feeds_on = min(ids.tolist()) < 0, None
        if oldest and self.feeds_on_oldest:
            if runner.feeds_itself:
                feeds_on = oldest.step.number
            else:
                assert oldest.output.tokens is not None
                ids[ids < 0] = np.maximum(oldest.output.tokens[~ids[ids < 0]], 0)
        runner.forward(step, ids, feeds_on)

    def sample(self, penalties: Penalties, masks: Masks) -> None:
        """Launch the sampler, once the earlier tokens of this step's sequences have been read."""
        ends = list(itertools.accumulate(len(chunk.positions) for chunk in self.step.chunks))
        places = (
            place
            for end, chunk in zip(ends, self.step.chunks, strict=True)
            if chunk.final
            for place in range(end - 1 - len(chunk.drafts), end)
        )
        rows, scored = dict(zip(places, self._rows, strict=True)), list(self._prompt_blocks(ends))
        logprobs = any(chunk.sequence.sampling.logprobs is not None for chunk in self.finals)
        self.runner.sample(rows, penalties, masks, scored, logprobs)

    @functools.cached_property
    def output(self) -> StepOutput:
        """The step's output, once it is there. Only the oldest step may ask."""
        return self.runner.read()

    def read(self) -> Iterator[tuple[Chunk, list[tuple[int, Score | None]]]]:
        """Wait for the step, and yield the new tokens of each chunk that got any.

        A draft's row counts only if the row before it yielded that very draft. Every token is thus the one
        that a step without drafts would have drawn.
        """
        output = self.output
        for sequences, scores in zip(self._scored, output.prompt_scores, strict=True):
            for row, sequence in enumerate(sequences):
                sequence.prompt_scores.append(score_of(scores, row, sequence.sampling.prompt_logprobs or 0))
        tokens = [] if output.tokens is None else output.tokens.tolist()
        for chunk in self.finals:
            first = last = self._first_rows[chunk.sequence]
            while last - first < len(chunk.drafts) and tokens[last] == chunk.drafts[last - first]:
                last += 1
            yield chunk, [(tokens[row], self._score(row)) for row in range(first, last + 1)]

    def _score(self, row: int) -> Score | None:
        top, scores = self._rows[row].sequence.sampling.logprobs, self.output.scores
        return None if top is None or scores is None else score_of(scores, row, top)

    def _prompt_blocks(self, ends: list[int]) -> Iterator[tuple[list[int], np.ndarray]]:
        """The prompt rows to score, in blocks of a decode step's size: a whole chunk's logits never exist."""
        entries = [
            (chunk.sequence, end - chunk.positions.stop + position, chunk.sequence.tokens[position + 1])
            for end, chunk in zip(ends, self.step.chunks, strict=True)
            for position in chunk.scored
        ]
        block = self.runner.buckets.sequences
        for start in range(0, len(entries), block):
            sequences, rows, targets = zip(*entries[start : start + block], strict=True)
            self._scored.append(sequences)
            yield list(rows), padded(list(targets), block)


def score_of(scores: Scores, row: int, top: int) -> Score:
    chosen, ids, logprobs = scores
    return Score(
        float(chosen[row]), tuple(zip(ids[row, :top].tolist(), logprobs[row, :top].tolist(), strict=True))
    )
