"""The prefill side: copies pages out as soon as they are computed, and no faster than they are taken."""

import dataclasses
import queue
from collections.abc import Callable, Iterator

from infire_jax.contracts.engine import Request, Sampling
from infire_jax.contracts.kv_transfer import BLOCK_TOKENS, KVBlock, Prefilled, PrefillJob
from infire_jax.runner.model_runner import ModelRunner
from infire_jax.scheduler.scheduler import Scheduler
from infire_jax.scheduler.sequence import Sequence

# Copies that wait for their readers take memory beside the pool. A transfer may always have one.
BLOCKS_AHEAD = 16
BLOCKS_AHEAD_IN_ALL = 32


class Export:
    """A `Transfer`. `errand` runs a function on the engine's thread."""

    def __init__(
        self, job: PrefillJob, exports: "Exports", errand: Callable[[Callable[[], object]], None]
    ) -> None:
        self.items: queue.SimpleQueue[KVBlock | Prefilled | Exception | None] = queue.SimpleQueue()
        sampling = Sampling(max_tokens=0, seed=0, prompt_logprobs=job.prompt_logprobs)
        request = Request(job.request_id, job.token_ids, sampling, cache_scope=job.cache_scope)
        self.sequence = Sequence(request, 0, self.items.put, exported=True)  # type: ignore[arg-type]
        self.sent, self.untaken = job.start, 0
        self._exports, self._errand = exports, errand

    def __iter__(self) -> Iterator[KVBlock | Prefilled]:
        while isinstance(item := self.items.get(), KVBlock):
            self._errand(self._taken)
            yield item
        if isinstance(item, Exception):
            raise item
        if item is not None:
            yield item

    def cancel(self) -> None:
        self.items.put(None)
        self._errand(lambda: self._exports.drop(self))

    def _taken(self) -> None:
        self.untaken -= 1


@dataclasses.dataclass
class Exports:
    """Lives on the engine's thread."""

    scheduler: Scheduler
    runner: ModelRunner
    open: list[Export] = dataclasses.field(default_factory=list)

    def drop(self, export: Export) -> None:
        self.scheduler.remove(export.sequence)
        if export in self.open:
            self.open.remove(export)

    def tend(self) -> None:
        for export in self.open:
            if export.sequence.pages:
                self._send(export)
        self.open = [export for export in self.open if export.untaken or not export.sequence.ended]

    def _send(self, export: Export) -> None:
        sequence = export.sequence
        while export.sent < (stop := min(export.sent + BLOCK_TOKENS, sequence.length)) <= sequence.computed:
            crowded = sum(each.untaken for each in self.open) >= BLOCKS_AHEAD_IN_ALL
            if export.untaken >= (1 if crowded else BLOCKS_AHEAD):
                return
            layers = self.runner.extract(sequence.pages, export.sent, stop, sequence.length)
            export.items.put(KVBlock(export.sent, stop, layers))
            export.sent, export.untaken = stop, export.untaken + 1
        scored = sequence.sampling.prompt_logprobs is None or len(sequence.prompt_scores) == sequence.length
        if export.sent >= sequence.length and scored:
            self.scheduler.remove(sequence)
            export.items.put(Prefilled(sequence.cached_tokens or 0, tuple(sequence.prompt_scores)))
