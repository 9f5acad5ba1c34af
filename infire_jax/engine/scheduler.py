"""Decides what each step computes: continuous batching, chunked prefill, preemption and micro-batches."""

import dataclasses
from collections import abc, deque

from infire_jax.engine.pages import PageAllocator, page_key
from infire_jax.engine.sequence import Sequence


@dataclasses.dataclass(frozen=True)
class Limits:
    sequences: int
    batched_tokens: int
    stages: int = 1
    # Every micro-batch reads the weights again, which is free only once it is bound by arithmetic.
    least_micro_batch: int = 1

    def micro_batches(self, tokens: int) -> int:
        return max(1, min(self.stages, tokens // self.least_micro_batch))


@dataclasses.dataclass(frozen=True)
class Chunk:
    sequence: Sequence
    positions: range
    scored: range  # the positions that score a prompt token
    final: bool  # it reaches the sequence's end, so its last position yields the next token


@dataclasses.dataclass(frozen=True)
class Step:
    number: int
    decode: bool
    chunks: tuple[Chunk, ...]


class Scheduler:
    def __init__(self, limits: Limits, allocator: PageAllocator) -> None:
        self.limits, self.allocator = limits, allocator
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._steps = 0
        self._decode_first = False

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if not sequence.ended:
            sequence.ended = True
            (self.running if sequence.pages else self.waiting).remove(sequence)
            self._release(sequence)

    def plan(self, in_flight: abc.Sequence[Step]) -> Step | None:
        """The next step, given those whose tokens have not been read, oldest first.

        Prefill and decode take turns, so a long prompt delays a running stream by one chunk at most.
        """
        for decode in (self._decode_first, not self._decode_first):
            chunks = self._plan_decode(in_flight) if decode else self._plan_prefill()
            if chunks:
                self._steps, self._decode_first = self._steps + 1, not decode
                return Step(self._steps, decode, tuple(chunks))
        return None

    def _plan_prefill(self) -> list[Chunk]:
        unfinished = deque(sequence for sequence in self.running if not sequence.decoding)
        budget, chunks = self.limits.batched_tokens, []
        while budget and (sequence := unfinished.popleft() if unfinished else self._admit()):
            chunks.append(self._take(sequence, min(budget, sequence.length - sequence.computed)))
            budget -= len(chunks[-1].positions)
        return chunks

    def _admit(self) -> Sequence | None:
        """Start the first waiting sequence, if there are pages for all of it and for the others to grow."""
        if not self.waiting or len(self.running) == self.limits.sequences:
            return None
        sequence, size = self.waiting[0], self.allocator.page_size
        if len(sequence.tokens) < sequence.length:  # it was preempted while its token was in flight
            return None
        # The cache holds no logits, so the last position is always computed, as are those to be scored.
        reusable = sequence.unscored.start if sequence.unscored else sequence.length - 1
        shared = self.allocator.cached(self._keys(sequence, reusable // size))
        pages = self.allocator.acquire(-(-sequence.length // size) - len(shared), shared, len(self.running))
        if pages is None:
            return None
        sequence.pages, sequence.published, sequence.computed = pages, len(shared), len(shared) * size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self.running.append(self.waiting.popleft())
        return sequence

    def _plan_decode(self, in_flight: abc.Sequence[Step]) -> list[Chunk]:
        decoding = [sequence for sequence in self.running if sequence.decoding and sequence.wants_token]
        micro_batches = self.limits.micro_batches(len(decoding))
        if sum(step.decode for step in list(in_flight)[1:]) >= micro_batches:
            return []
        # The oldest step's tokens go from device to device; those of later steps are not there yet.
        newest = in_flight[0].number if in_flight else self._steps
        ready = sorted(
            (s for s in decoding if s.last_step <= newest), key=lambda sequence: sequence.last_step
        )
        chosen = set(ready[: -(-len(decoding) // micro_batches)])
        return [
            self._take(sequence, 1) for sequence in decoding if sequence in chosen and self._grow(sequence)
        ]

    def _grow(self, sequence: Sequence) -> bool:
        """Make room for one more token, at the cost of the youngest sequences, which may include this one."""
        while sequence.pages and sequence.length > len(sequence.pages) * self.allocator.page_size:
            if page := self.allocator.acquire(1):
                sequence.pages += page
            else:
                self.preemptions += 1
                self.waiting.appendleft(self.running.pop())
                self._release(self.waiting[0])
        return bool(sequence.pages)

    def _take(self, sequence: Sequence, count: int) -> Chunk:
        positions, unscored = range(sequence.computed, sequence.computed + count), sequence.unscored
        scored = range(unscored.start, max(unscored.start, min(unscored.stop, positions.stop)))
        sequence.computed, sequence.last_step = positions.stop, self._steps + 1
        sequence.scored += len(scored)
        sequence.decoding = sequence.computed == sequence.length
        sequence.length += (
            sequence.decoding
        )  # also where max_tokens is 0: its result is in flight all the same
        # A later chunk of this very step may share these pages: a layer stores before it attends.
        keys = self._keys(sequence, min(sequence.computed, len(sequence.tokens)) // self.allocator.page_size)
        for index in range(sequence.published, len(keys)):
            self.allocator.publish(sequence.pages[index], keys[index])
        sequence.published = len(keys)
        return Chunk(sequence, positions, scored, sequence.decoding)

    def _keys(self, sequence: Sequence, pages: int) -> list[bytes]:
        keys, size = sequence.page_keys, self.allocator.page_size
        for index in range(len(keys), pages):
            keys.append(
                page_key(keys[-1] if keys else b"", sequence.tokens[index * size : (index + 1) * size])
            )
        return keys if len(keys) == pages else keys[:pages]

    def _release(self, sequence: Sequence) -> None:
        self.allocator.release(sequence.pages)
        sequence.pages, sequence.computed, sequence.decoding = [], 0, False
