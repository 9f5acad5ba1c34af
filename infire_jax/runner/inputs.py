"""A step's inputs for the devices: arrays in a few fixed sizes, so that few programs serve."""

import dataclasses
import functools
import hashlib
import math
import mmap
import struct
from collections import abc
from typing import Any

import jax
import numpy as np

from infire_jax.contracts.kv_transfer import BLOCK_TOKENS
from infire_jax.kernels.attention.paged import NULL_PAGE, Batch
from infire_jax.scheduler.cache_groups import CacheGroups
from infire_jax.scheduler.scheduler import LEAST_PREFILL, Step
from infire_jax.scheduler.sequence import Row, Sequence

CERTAINTY = 1 << 30  # a probability of 1, in the sampler's whole numbers
PADDING = 2**31 - 1  # an id outside any vocabulary, which is embedded as zeros; kernels may skip such rows
MAPPED_BYTES = 1 << 18  # from which a page table costs more to clear and copy than to map


@dataclasses.dataclass(frozen=True)
class Buckets:
    sequences: int  # in one step; in decode each draft counts as one
    batched_tokens: int
    groups: CacheGroups = dataclasses.field(default=CacheGroups(1))
    length: int = 1  # of the longest sequence

    @functools.cached_property
    def rows(self) -> tuple[int, ...]:
        """The sizes of a decode step, and of the logits."""
        return doublings(1, self.sequences)

    @functools.cached_property
    def tokens(self) -> tuple[int, ...]:
        """The sizes of a prefill step."""
        return doublings(LEAST_PREFILL, self.batched_tokens)

    def for_rows(self, count: int) -> int:
        return next(size for size in self.rows if size >= count)

    def widened(self, table: int, batch: Any) -> Batch:
        """The batch with the page table that the programs take, which has room for the longest sequences."""
        rows, width = batch.page_tables.shape
        pages = untouched_zeros(len(batch.starts) - 1, self.groups.width(table, self.length))
        pages[:rows, :width] = batch.page_tables
        return Batch(batch.positions, batch.slots, batch.starts, pages, batch.decode)  # type: ignore[arg-type]

    def block(
        self, tables: abc.Sequence[abc.Sequence[int]] = (), start: int = 0, stop: int = 0
    ) -> np.ndarray:
        """Each table's pages for one block of a KV transfer, filled up with the null page."""
        size = self.groups.page_size
        block = np.full((len(self.groups.specs), BLOCK_TOKENS // size), NULL_PAGE, np.int32)
        for row, pages in zip(block, tables, strict=False):
            held = pages[start // size : -(-stop // size)]
            row[: len(held)] = held
        return block


def untouched_zeros(*shape: int) -> np.ndarray:
    """Zeros that cost only what is written: the system clears them lazily, and the CPU reads in place."""
    if (size := 4 * math.prod(shape)) < MAPPED_BYTES:
        return np.zeros(shape, np.int32)
    return np.ndarray(shape, np.int32, mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


def doublings(least: int, most: int) -> tuple[int, ...]:
    return (*(least << shift for shift in range(most.bit_length()) if least << shift < most), most)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SamplingBatch:
    """Each row's settings for the sampler."""

    temperature: Any
    top_k: Any  # 0 is off
    top_p: Any  # of CERTAINTY
    min_p: Any
    uniform: Any  # in [0, 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LogitAdjustments:
    """Changes to single logits: a repetition penalty, and then a bias. No logit occurs twice."""

    rows: Any
    ids: Any
    repetition: Any
    bias: Any


def blank_forward(buckets: Buckets, size: int, decode: bool) -> tuple[np.ndarray, list[Batch]]:
    """A step of nothing but padding, as the programs take it."""
    batches = batches_of(buckets, Step(0, decode, ()), size)
    return padded([], size, PADDING), [buckets.widened(table, batch) for table, batch in enumerate(batches)]


def ids_of(buckets: Buckets, step: Step, unread: abc.Mapping[Sequence, int]) -> np.ndarray:
    """A step's token ids, padded to its program's size. The id `~row` is the `unread` token of that row."""
    ids: list[int] = []
    for chunk in step.chunks:
        known = chunk.sequence.tokens[chunk.positions.start : chunk.positions.stop]
        ids += [*known, *chunk.drafts] or [~unread[chunk.sequence]]
    size = next(size for size in (buckets.rows if step.decode else buckets.tokens) if size >= len(ids))
    return padded(ids, size, PADDING)


def batches_of(buckets: Buckets, step: Step, size: int) -> list[Batch]:
    """The places of a step's tokens on each page table."""
    return [place(buckets, step, table, size) for table in range(len(buckets.groups.specs))]


def place(buckets: Buckets, step: Step, table: int, size: int) -> Batch:
    """A batch of NumPy arrays, with only the live part of its page table.

    In decode each token is a sequence of its own, so drafts need no other program: they repeat a page table,
    and a layer stores before it attends.
    """
    groups, page = buckets.groups, buckets.groups.page_size
    positions: list[int] = []
    slots: list[int] = []
    starts, tables, relative = [0], [], groups.is_relative(table)
    for chunk in step.chunks:
        start, stop = chunk.positions.start, chunk.positions.stop
        skipped = groups.span(table, start, stop).start if relative else 0
        pages = chunk.sequence.pages[table][skipped : -(-stop // page)]
        own = range(start - skipped * page, stop - skipped * page)
        positions += own
        slots += [pages[position // page] * page + position % page for position in own]
        for length in [1] * len(own) if step.decode else [len(own)]:
            starts.append(starts[-1] + length)
            tables.append(pages)
    live = np.zeros((len(tables), max(map(len, tables), default=0)), np.int32)
    for row, pages in enumerate(tables):
        live[row, : len(pages)] = pages
    bounds = padded(starts, min(size, buckets.sequences) + 1, starts[-1])
    return Batch(padded(positions, size), padded(slots, size), bounds, live, step.decode)  # type: ignore[arg-type]


def padded(values: list[int], size: int, fill: int = 0) -> np.ndarray:
    return np.array(values + [fill] * (size - len(values)), np.int32)


def sampling_batch_of(rows: abc.Sequence[Row], size: int) -> SamplingBatch:
    temperature, min_p, uniform = np.zeros((3, size), np.float32)
    top_k, top_p = np.zeros(size, np.int32), padded([], size, CERTAINTY)
    for at, row in enumerate(rows):
        sampling = row.sequence.sampling
        if sampling.temperature > 0:
            temperature[at], min_p[at] = sampling.temperature, sampling.min_p
            top_k[at], top_p[at] = min(sampling.top_k, CERTAINTY), max(1, sampling.top_p * CERTAINTY)
            uniform[at] = noise(row.sequence, row.position)
    return SamplingBatch(temperature, top_k, top_p, min_p, uniform)


def noise(sequence: Sequence, position: int) -> float:
    """A row's uniform random number, from the seed, the sample's index and the position alone."""
    digest = hashlib.blake2b(
        struct.pack("<3Q", sequence.sampling.seed, sequence.request.first_index + sequence.index, position),
        digest_size=4,
    )
    return min(int.from_bytes(digest.digest(), "little") / 2**32, 1 - 2**-24)
