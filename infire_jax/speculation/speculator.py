"""Adds drafts to the scheduler's decode steps, as many as are expected to give the most tokens a second."""

import dataclasses
from collections import abc

from infire_jax.contracts.engine import EngineStats
from infire_jax.runner.masks import Masks
from infire_jax.runner.penalties import Penalties
from infire_jax.scheduler.scheduler import Chunk, Scheduler, Step
from infire_jax.scheduler.sequence import Sequence
from infire_jax.speculation.drafter import Drafter
from infire_jax.speculation.estimates import Costs, size_of

LEAST_CHANCE = 0.1  # of a draft and all before it
LEAST_GAIN = 1.03
TURNAROUND_SECONDS = 0.001  # that the devices wait for the host, where a step cannot be launched ahead
ALERT_STEPS = 3  # after an accepted draft, in which tokens are read first in any case


class Speculator:
    """Plans drafts: up to `most` for a sequence, and `rows` tokens in a step. `always` fills the step."""

    def __init__(self, scheduler: Scheduler, drafter: Drafter, most: int, rows: int, always: bool) -> None:
        self._scheduler, self._drafter = scheduler, drafter
        self._most, self._rows, self._always = most, rows, always
        self._costs = Costs()
        self._alert = self._drafts = self._draft_tokens = 0
        self._accepted = [0] * most

    def plan(self, in_flight: abc.Sequence[Step], penalties: Penalties, masks: Masks) -> Step | None:
        """The next step, with drafts. While they do not pay, steps are launched ahead as without them."""
        self._drafter.sweep()
        step = self._scheduler.plan(in_flight, lambda due: self._must_read(due, in_flight), self._rows)
        if step is None or not step.decode:
            return step
        sequences = [chunk.sequence for chunk in step.chunks]
        if any(len(sequence.tokens) < sequence.computed for sequence in sequences):
            return step
        spare = self._rows - sum(len(chunk.positions) for chunk in step.chunks)
        counts = {
            sequence: room
            for sequence, count in self._choose(sequences, spare).items()
            if (room := self._scheduler.room_for_drafts(sequence, count))
        }
        drafts = self._drafter.draft(counts, penalties, masks) if counts else {}
        chunks = (extended(chunk, drafts.get(chunk.sequence, ())) for chunk in step.chunks)
        return dataclasses.replace(step, chunks=tuple(chunks))

    def learn(self, step: Step, accepted: abc.Sequence[int], seconds: float) -> None:
        """Learn from a decode step, and the number of accepted drafts in each of its chunks."""
        self._costs.tick()
        self._costs.add(sum(len(chunk.positions) for chunk in step.chunks), seconds)
        self._alert = ALERT_STEPS if any(accepted) else max(self._alert - 1, 0)
        verdicts = {
            chunk.sequence: (len(chunk.drafts), right)
            for chunk, right in zip(step.chunks, accepted, strict=True)
            if chunk.drafts
        }
        self._drafter.learn(verdicts)
        for drafted, right in verdicts.values():
            self._drafts += 1
            self._draft_tokens += drafted
            for position in range(right):
                self._accepted[position] += 1

    def counted(self, stats: EngineStats) -> EngineStats:
        """The stats with the speculation counts added. Safe from any thread."""
        return dataclasses.replace(
            stats,
            accepted_by_position=tuple(self._accepted),
            drafts=self._drafts,
            draft_tokens=self._draft_tokens,
        )

    def _must_read(self, due: list[Sequence], in_flight: abc.Sequence[Step]) -> bool:
        """Whether to read tokens first: a draft needs the whole text, and the step after one its length."""
        if not (unread := {sequence for sequence in due if sequence.unread}):
            return False
        if any(chunk.drafts and chunk.sequence in unread for step in in_flight for chunk in step.chunks):
            return True
        spare = self._rows - self._scheduler.tokens_of(due)
        return spare > 0 and (self._always or self._alert > 0 or bool(self._choose(due, spare)))

    def _choose(self, sequences: list[Sequence], spare: int) -> dict[Sequence, int]:
        """How many of `spare` rows each sequence gets. The likeliest come first, whoever's they are."""
        if not spare:
            return {}
        offers = []
        for sequence in sequences:
            left = sequence.prompt_length + sequence.sampling.max_tokens - len(sequence.tokens)
            chance = 1.0
            for each in self._drafter.chances(sequence, min(self._most, spare, left - 1)):
                if (chance := chance * each) < LEAST_CHANCE and not self._always:
                    break
                offers.append((chance, sequence))
        offers = sorted(offers, key=lambda offer: -offer[0])[:spare]
        counts: dict[Sequence, int] = {}
        if self._always:
            for _, sequence in offers:
                counts[sequence] = counts.get(sequence, 0) + 1
            return counts
        if not offers or not (plain := self._costs.estimate(len(sequences))):
            return {}
        best, best_speed, tokens = {}, LEAST_GAIN * len(sequences) / plain, float(len(sequences))
        for rows, (chance, sequence) in enumerate(offers, len(sequences) + 1):
            counts[sequence], tokens = counts.get(sequence, 0) + 1, tokens + chance
            if rows == size_of(rows) or rows == len(sequences) + len(offers):
                # A recurrent state takes the accepted drafts only in the next step, which they make larger.
                replayed = round(tokens - len(sequences)) * self._scheduler.recurrent
                seconds = (
                    self._costs.estimate(rows + replayed) + self._drafter.seconds(counts) + TURNAROUND_SECONDS
                )
                if tokens / seconds > best_speed:
                    best, best_speed = dict(counts), tokens / seconds
        return best


def extended(chunk: Chunk, drafts: tuple[int, ...]) -> Chunk:
    positions = range(chunk.positions.start, chunk.positions.stop + len(drafts))
    return Chunk(chunk.sequence, positions, chunk.scored, chunk.final, drafts, chunk.state)
