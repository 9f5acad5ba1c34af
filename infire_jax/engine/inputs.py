"""What the host tells the devices about a step: arrays in a few fixed sizes, so that few programs serve."""

import dataclasses
import hashlib
import struct
from collections import abc
from typing import Any

import jax
import numpy as np

from infire_jax.engine.paging import Paging
from infire_jax.engine.scheduler import LEAST_PREFILL, Chunk, Step
from infire_jax.engine.sequence import Sequence
from infire_jax.handover.contract import BLOCK_TOKENS
from infire_jax.layers.attention.paged import NULL_PAGE, Batch

CERTAINTY = 1 << 30  # a probability of 1, in the sampler's whole numbers


@dataclasses.dataclass(frozen=True)
class Buckets:
    sequences: int
    batched_tokens: int
    paging: Paging = dataclasses.field(default=Paging(1))
    length: int = 1  # of the longest sequence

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

    def block(
        self, tables: abc.Sequence[abc.Sequence[int]] = (), start: int = 0, stop: int = 0
    ) -> np.ndarray:
        """Each table's pages for one block of a hand-over, filled up with the null page."""
        size = self.paging.page_size
        block = np.full((len(self.paging.chunks), BLOCK_TOKENS // size), NULL_PAGE, np.int32)
        for row, pages in zip(block, tables, strict=False):
            held = pages[start // size : -(-stop // size)]
            row[: len(held)] = held
        return block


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


def blank_forward(buckets: Buckets, size: int, decode: bool) -> tuple[np.ndarray, list[Batch]]:
    """A step of nothing but padding."""
    sequences, paging = min(size, buckets.sequences), buckets.paging

    def blank(table: int) -> Any:
        positions, slots = np.zeros((2, size), np.int32)
        pages = np.full((sequences, paging.width(table, buckets.length)), NULL_PAGE, np.int32)
        return Batch(positions, slots, np.zeros(sequences + 1, np.int32), pages, decode)  # type: ignore[arg-type]

    return np.zeros(size, np.int32), [blank(table) for table in range(len(paging.chunks))]


def forward_inputs(
    buckets: Buckets, step: Step, unread: abc.Sequence[Chunk]
) -> tuple[np.ndarray, list[Batch]]:
    """A step's token ids, and their places on each table. The id `~row` is that row's token of `unread`."""
    count = sum(len(chunk.positions) for chunk in step.chunks)
    size = next(size for size in (buckets.rows if step.decode else buckets.tokens) if size >= count)
    ids, batches = blank_forward(buckets, size, step.decode)
    rows, start = {chunk.sequence: row for row, chunk in enumerate(unread)}, 0
    for chunk in step.chunks:
        known = chunk.sequence.tokens[chunk.positions.start : chunk.positions.stop]
        ids[start : start + len(chunk.positions)] = known or ~rows[chunk.sequence]
        start += len(chunk.positions)
    for table, batch in enumerate(batches):
        place(step, buckets.paging, table, batch)
    return ids, batches


def place(step: Step, paging: Paging, table: int, batch: Any) -> None:
    """Fill a batch of NumPy arrays. Positions count from the first page that the table still holds."""
    count = 0
    for index, chunk in enumerate(step.chunks):
        span = paging.span(table, chunk.positions.start, chunk.positions.stop)
        first = chunk.positions.start - span.start * paging.page_size
        batch.positions[count : count + len(chunk.positions)] = range(first, first + len(chunk.positions))
        batch.page_tables[index, : len(span)] = chunk.sequence.pages[table][span.start : span.stop]
        batch.starts[index + 1 :] = count = count + len(chunk.positions)
    owners = np.repeat(np.arange(len(batch.page_tables)), np.diff(batch.starts))
    pages, offsets = np.divmod(batch.positions[:count], paging.page_size)
    batch.slots[:count] = batch.page_tables[owners, pages] * paging.page_size + offsets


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
