"""Drafts by a small model. It has pages and a prefix cache of its own, and reads a text only when asked.

It samples as the request does, with the very noise of the position that it drafts. So the nearer its
distribution is to the model's, the likelier it draws the same token.
"""

import dataclasses
import logging
from collections.abc import Iterable, Mapping

from infire_jax.runner.masks import Masks
from infire_jax.runner.model_runner import ModelRunner
from infire_jax.runner.penalties import Penalties
from infire_jax.runner.sampler import BROKEN
from infire_jax.scheduler.pages import PageAllocator
from infire_jax.scheduler.recurrent import manager_for
from infire_jax.scheduler.scheduler import LEAST_PREFILL, Chunk, Step
from infire_jax.scheduler.sequence import Row, Sequence, StateRun
from infire_jax.speculation.drafter import Drafter
from infire_jax.speculation.estimates import Costs, HitRate

logger = logging.getLogger("infire_jax")

# A sequence's hit rate starts from that of all sequences, and that from a hope. Lives are in decode steps.
HOPE, HOPE_WEIGHT, SHARED_HALF_LIFE = 0.7, 2, 256
SHARED_WEIGHT, OWN_HALF_LIFE = 4, 16
PAYBACK_STEPS = 128  # at most, over which reading a text has to pay for itself


@dataclasses.dataclass
class Shadow:
    """What the draft model holds of a sequence."""

    own: Sequence  # with the same list of tokens, and other pages
    rate: HitRate = dataclasses.field(default_factory=lambda: HitRate(OWN_HALF_LIFE))
    computed_drafts: tuple[int, ...] = ()  # their KV follows that of the computed tokens

    @property
    def behind(self) -> int:
        return len(self.own.tokens) - self.own.computed


class DraftModel(Drafter):
    """Drafts with a small model. `vocab_size` is that of the model for which it drafts."""

    def __init__(self, runner: ModelRunner, vocab_size: int) -> None:
        self._runner, self._buckets, self._vocab_size = runner, runner.buckets, vocab_size
        self._kv_cache = manager_for(
            PageAllocator(runner.pages, self._buckets.groups.page_size), self._buckets.groups
        )
        self._shadows: dict[Sequence, Shadow] = {}
        self._rate, self._costs = HitRate(SHARED_HALF_LIFE), Costs()
        self._reading_seconds = 0.0  # for a token
        self._now = self._launched = 0
        self._warned = False

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        shared = self._rate.estimate(HOPE, HOPE_WEIGHT, self._now)
        chance = self._shadow(sequence).rate.estimate(shared, SHARED_WEIGHT, self._now)
        return [chance] * min(most, self._buckets.length + 1 - len(sequence.tokens))

    def seconds(self, counts: Mapping[Sequence, int]) -> float:
        seconds = max(counts.values()) * self._costs.estimate(len(counts))
        for sequence, count in counts.items():
            left = sequence.prompt_length + sequence.sampling.max_tokens - len(sequence.tokens)
            steps = min(left / (1 + count), PAYBACK_STEPS)
            seconds += self._shadows[sequence].behind * self._reading_seconds / steps
        return seconds

    def draft(
        self, counts: Mapping[Sequence, int], penalties: Penalties, masks: Masks
    ) -> dict[Sequence, tuple[int, ...]]:
        ready = self._catch_up(list(counts))
        chunks = {each: self._take(self._shadows[each], self._shadows[each].behind) for each in ready}
        depths = {
            each: 1 + self._kv_cache.reserve(chunks[each].sequence, counts[each] - 1, 0) for each in ready
        }
        # A recurrent state stays at the last certain token, and the drafts go on in a state of their own.
        allocator, state_pages = self._kv_cache.allocator, self._buckets.groups.state_pages
        scratch = {
            each: allocator.acquire(state_pages) or [] for each in ready if state_pages and depths[each] > 1
        }
        depths |= {each: 1 for each, pages in scratch.items() if not pages}
        chunks = dict(zip(chunks, self._with_states(chunks.values()), strict=True))
        drafts: dict[Sequence, tuple[int, ...]] = dict.fromkeys(ready, ())
        unread: dict[Sequence, int] = {}  # each sequence's row in the step before
        depth = 0
        # As in the engine's loop, a step is launched before the tokens that it feeds on are read.
        while chunks or unread:
            if chunks:
                fed = {self._shadows[each].own: row for each, row in unread.items()}
                self._forward(list(chunks.values()), decode=True, unread=fed)
            if unread:
                for sequence, token in self._read(unread).items():
                    row = Row(sequence, drafts[sequence])
                    if depths[sequence] < depth:
                        continue
                    if 0 <= token < self._vocab_size and masks.goes_on(row, token):
                        drafts[sequence] += (token,)
                    else:
                        depths[sequence] = 0
            rows = [Row(each, drafts[each]) for each, chunk in chunks.items() for _ in chunk.positions]
            if rows:
                self._runner.sample(dict(enumerate(rows)), penalties, masks)
            unread, depth = {row.sequence: at for at, row in enumerate(rows)}, depth + 1
            chunks = {
                each: next_after(chunk, scratch.get(each, []))
                for each, chunk in chunks.items()
                if depth < depths[each]
            }
        for sequence, own in drafts.items():
            self._shadows[sequence].computed_drafts = () if state_pages else own[:-1]
            allocator.release(scratch.get(sequence, ()))
        return drafts

    def learn(self, verdicts: Mapping[Sequence, tuple[int, int]]) -> None:
        self._now += 1
        self._costs.tick()
        self._reading_seconds *= 0.5 ** (1 / SHARED_HALF_LIFE)  # or one slow step would deter for good
        for sequence, (drafted, right) in verdicts.items():
            self._rate.add(right, min(right + 1, drafted), self._now)
            if shadow := self._shadows.get(sequence):
                shadow.rate.add(right, min(right + 1, drafted), self._now)
                shadow.own.computed += min(right, len(shadow.computed_drafts))

    def sweep(self) -> None:
        for sequence in [sequence for sequence in self._shadows if not sequence.pages]:
            self._kv_cache.close(self._shadows.pop(sequence).own)

    def _shadow(self, sequence: Sequence) -> Shadow:
        if sequence not in self._shadows:
            self._shadows[sequence] = Shadow(sequence.twin())
        return self._shadows[sequence]

    def _open(self, shadow: Shadow) -> bool:
        """Take pages for the text so far, if there are any."""
        own = shadow.own
        own.length, shadow.computed_drafts = len(own.tokens), ()
        return self._kv_cache.advance(own) if own.pages else self._kv_cache.open(own, own.length - 1, spare=0)

    def _catch_up(self, sequences: list[Sequence]) -> list[Sequence]:
        """Prefill the draft model, and return the sequences whose remaining tokens fit into one decode step.

        The others get one prefill step between them, so a long text holds up no stream for longer.
        """
        groups, chunks, ready = self._buckets.groups, [], []
        budget, spare = self._buckets.batched_tokens, self._buckets.sequences - len(sequences)
        for sequence in sorted(sequences, key=lambda each: self._shadows[each].behind):
            shadow = self._shadows[sequence]
            # Opened only now, so that it finds in the prefix cache what those before it have just taken.
            if not (budget or shadow.own.pages) or not self._open(shadow):
                continue
            if shadow.behind > groups.run_from(shadow.own.computed, min(1 + spare, LEAST_PREFILL)):
                if count := self._kv_cache.run_length(shadow.own, min(shadow.behind - 1, budget)):
                    chunks.append(self._take(shadow, count))
                    budget -= count
                if shadow.behind > 1:
                    continue
            spare -= shadow.behind - 1
            ready.append(sequence)
        if chunks:
            self._forward(self._with_states(chunks), decode=False, unread={})
            self._runner.sample({}, Penalties(), Masks())
            seconds, tokens = self._runner.read().seconds, self._buckets.batched_tokens - budget
            self._reading_seconds = seconds / max(tokens, LEAST_PREFILL)
        return [sequence for sequence in ready if self._kv_cache.advance(self._shadows[sequence].own)]

    def _take(self, shadow: Shadow, count: int) -> Chunk:
        own = shadow.own
        own.computed += count
        self._kv_cache.publish(own)
        return Chunk(own, range(own.computed - count, own.computed), range(0), final=False)

    def _with_states(self, chunks: Iterable[Chunk]) -> list[Chunk]:
        return [chunk.with_state(self._kv_cache) if chunk.sequence.state else chunk for chunk in chunks]

    def _forward(self, chunks: list[Chunk], decode: bool, unread: Mapping[Sequence, int]) -> None:
        self._launched += 1
        step = Step(self._launched, decode, tuple(chunks))
        self._runner.launch(self._runner.pack(step, unread, step.number - 1))

    def _read(self, rows: Mapping[Sequence, int]) -> dict[Sequence, int]:
        output = self._runner.read()
        assert output.tokens is not None
        self._costs.add(len(rows), output.seconds)
        tokens = {sequence: int(output.tokens[row]) for sequence, row in rows.items()}
        if BROKEN in tokens.values() and not self._warned:
            self._warned = True
            logger.warning("the draft model's logits are NaN or infinite; such steps go on without drafts")
        return tokens


def next_after(chunk: Chunk, scratch: list[int]) -> Chunk:
    positions = range(chunk.positions.stop, chunk.positions.stop + 1)
    state = StateRun(chunk.state.target, scratch, 1) if chunk.state else None
    return Chunk(chunk.sequence, positions, range(0), final=False, state=state)
