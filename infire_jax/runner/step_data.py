"""A step as plain host data: what the engine's thread tells the pipeline, and rank 0 the other hosts."""

import dataclasses
from typing import TypeAlias

import numpy as np

from infire_jax.distributed.messages import sendable
from infire_jax.kernels.attention.paged import Batch
from infire_jax.runner.inputs import LogitAdjustments, SamplingBatch

Scores: TypeAlias = list[np.ndarray]  # what `sampler.score` returns

for kind in (LogitAdjustments, Batch, SamplingBatch):
    sendable(kind)


@sendable
@dataclasses.dataclass(frozen=True)
class StepInput:
    """The first half of a step. The id `~row` stands for that row of the tokens of the step `feeds_on`."""

    step: int
    ids: np.ndarray
    batches: list[Batch]  # one for each page table, of which it has the live part
    feeds_on: int | None = None


@sendable
@dataclasses.dataclass(frozen=True)
class SamplingInput:
    """A step's second half, from the last stage's output to tokens. It follows its `StepInput` directly."""

    scored: list[tuple[list[int], np.ndarray]]  # blocks of rows, each with the tokens to score
    rows: list[int]  # those that yield a token
    adjustments: list[LogitAdjustments]
    draws: SamplingBatch
    logprobs: bool
    allowed: np.ndarray | None = None  # a bit for each row and token, where a row has a grammar


@sendable
@dataclasses.dataclass(frozen=True)
class StepOutput:
    tokens: np.ndarray | None
    scores: Scores | None
    prompt_scores: list[Scores]  # for each block of `SamplingInput.scored`
    seconds: float  # that the last stage worked
