"""What the host tells the devices about a step: arrays in a few fixed sizes, so that few programs serve."""

import dataclasses
import hashlib
import struct
from collections import abc
from typing import Any

import jax
import numpy as np

from infire_jax.engine.scheduler import LEAST_PREFILL, Chunk, Step
from infire_jax.engine.sequence import Sequence
from infire_jax.handover.contract import BLOCK_TOKENS
from infire_jax.layers.attention.paged import NULL_PAGE, Batch

CERTAINTY = 1 << 30  # a probability of 1, in the sampler's whole numbers


@dataclasses.dataclass(frozen=True)
class Buckets:
    sequences: int
    batched_tokens: int
    page_size: int
    table_width: int

    @property
    def rows(self) -> tuple[int, ...]:
        """The sizes of a decode step, and of the logits."""
        return doublings(1, self.sequences)

    @property
    def tokens(self) -> tuple[int, ...]:
        """The sizes of a prefill step."""
        return doublings(LEAST_PREFILL, self.batched_tokens)

    def for_rows(self, count: int) -> int:
        return next(size for size in self.rows if size >= count)

    def block(self, pages: abc.Sequence[int]) -> np.ndarray:
        """The pages of one block of a hand-over, filled up with the null page."""
        spare = BLOCK_TOKENS // self.page_size - len(pages)
        return np.array([*pages, *[NULL_PAGE] * spare], np.int32)


def doublings(least: int, most: int) -> tuple[int, ...]:
    return (*(least << shift for shift in range(most.bit_length()) if least << shift < most), most)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Draws:
    """Each row's settings for the sampler."""

    temperature: Any
    top_k: Any  # 0 is off
    top_p: Any  # of CERTAINTY
    min_p: Any
    uniform: Any  # in [0, 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adjustments:
    """Changes to single logits: a repetition penalty, and then a bias. No logit occurs twice."""

    rows: Any
    ids: Any
    repetition: Any
    bias: Any


def blank_forward(buckets: Buckets, size: int, decode: bool) -> tuple[np.ndarray, Batch]:
    """A step of nothing but padding."""
    sequences = min(size, buckets.sequences)
    ids, positions, slots = np.zeros((3, size), np.int32)
    tables = np.full((sequences, buckets.table_width), NULL_PAGE, np.int32)
    return ids, Batch(positions, slots, np.zeros(sequences + 1, np.int32), tables, decode)  # type: ignore[arg-type]


def forward_inputs(buckets: Buckets, step: Step, unread: abc.Sequence[Chunk]) -> tuple[np.ndarray, Batch]:
    """The ids and places of a step's tokens. The id `~row` stands for the token of that row of `unread`."""
    count = sum(len(chunk.positions) for chunk in step.chunks)
    size = next(size for size in (buckets.rows if step.decode else buckets.tokens) if size >= count)
    ids, batch = blank_forward(buckets, size, step.decode)
    arrays: Any = batch  # NumPy's, until they are sent
    rows, start = {chunk.sequence: row for row, chunk in enumerate(unread)}, 0
    for index, chunk in enumerate(step.chunks):
        sequence, span = chunk.sequence, slice(start, start + len(chunk.positions))
        ids[span] = sequence.tokens[chunk.positions.start : chunk.positions.stop] or ~rows[sequence]
        arrays.positions[span] = chunk.positions
        arrays.page_tables[index, : len(sequence.pages)] = sequence.pages
        arrays.starts[index + 1 :] = start = span.stop
    owners = np.repeat(np.arange(len(arrays.page_tables)), np.diff(arrays.starts))
    pages, offsets = np.divmod(arrays.positions[:count], buckets.page_size)
    arrays.slots[:count] = arrays.page_tables[owners, pages] * buckets.page_size + offsets
    return ids, batch


def draws_of(chunks: abc.Sequence[Chunk], rows: int) -> Draws:
    temperature, min_p, uniform = np.zeros((3, rows), np.float32)
    top_k, top_p = np.zeros(rows, np.int32), np.full(rows, CERTAINTY, np.int32)
    for row, chunk in enumerate(chunks):
        sampling = chunk.sequence.sampling
        if sampling.temperature > 0:
            temperature[row], min_p[row] = sampling.temperature, sampling.min_p
            top_k[row], top_p[row] = min(sampling.top_k, CERTAINTY), max(1, sampling.top_p * CERTAINTY)
            uniform[row] = noise(chunk.sequence, chunk.positions.stop)
    return Draws(temperature, top_k, top_p, min_p, uniform)


def noise(sequence: Sequence, position: int) -> float:
    """Depends on the seed, the sample's index and the position, and on nothing else."""
    digest = hashlib.blake2b(
        struct.pack("<3Q", sequence.sampling.seed, sequence.request.first_index + sequence.index, position),
        digest_size=4,
    )
    return min(int.from_bytes(digest.digest(), "little") / 2**32, 1 - 2**-24)
