"""The decode side: a thread for each sequence on its way brings the KV onto the devices, between steps."""

import dataclasses
import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

from infire_jax.contracts.kv_transfer import BLOCK_TOKENS, KVBlock, Prefilled, PrefillJob, Transfer
from infire_jax.errors import InfireError, Unavailable
from infire_jax.runner.model_runner import ModelRunner
from infire_jax.scheduler.scheduler import Scheduler
from infire_jax.scheduler.sequence import Sequence

logger = logging.getLogger("infire_jax")

STAGED_BLOCKS = 16  # on the devices beside the pool, waiting for the running step to end


@dataclasses.dataclass(eq=False)
class Fetch:
    sequence: Sequence
    pages: list[list[int]]
    job: PrefillJob
    transfer: Transfer
    cancelled: bool = False

    @property
    def wanted(self) -> bool:
        """A sequence that is cancelled or preempted gives up its tables."""
        return self.sequence.pages is self.pages and not self.cancelled

    def cancel(self) -> None:
        self.cancelled = True
        self.transfer.cancel()


class Fetches:
    """Lives on the engine's thread. `errand` runs a function there, and `fail` ends a request."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        errand: Callable[[Callable[[], object]], None],
        fail: Callable[[Sequence, Exception], None],
    ) -> None:
        self._scheduler, self._runner, self._errand, self._fail = scheduler, runner, errand, fail
        self._open: dict[Fetch, threading.Thread] = {}
        self._room = threading.Semaphore(STAGED_BLOCKS)

    def tend(self) -> None:
        for fetch, thread in list(self._open.items()):
            if not fetch.wanted and not fetch.cancelled:
                fetch.cancel()
            if fetch.cancelled and not thread.is_alive():
                del self._open[fetch]
        while sequence := self._scheduler.admit_for_fetch():
            if sequence.computed == sequence.length - 1 and not sequence.unscored:
                self._scheduler.arrived(sequence)
            else:
                self._start(sequence)

    def close(self) -> None:
        for fetch in self._open:
            fetch.cancel()
        self._room.release(len(self._open) + 1)
        for thread in self._open.values():
            thread.join()  # the interpreter must not end while one is inside XLA

    def _start(self, sequence: Sequence) -> None:
        top = sequence.sampling.prompt_logprobs if sequence.unscored else None
        request, tokens = sequence.request, tuple(sequence.tokens)
        job = PrefillJob(request.request_id, tokens, sequence.computed, top, request.cache_scope)
        assert sequence.prefiller is not None
        try:
            fetch = Fetch(sequence, sequence.pages, job, sequence.prefiller(job))
        except InfireError as error:
            self._fail(sequence, error)
            return
        self._open[fetch] = threading.Thread(target=self._run, args=(fetch,), name="infire-kv", daemon=True)
        self._open[fetch].start()

    def _run(self, fetch: Fetch) -> None:
        try:
            outcome: Prefilled | Exception = self._receive(fetch)
        except Exception as error:
            if not isinstance(error, InfireError):
                logger.exception("the KV of request %s could not be fetched", fetch.job.request_id)
            outcome = error if isinstance(error, InfireError) else Unavailable(f"prefill failed: {error}")
        self._errand(lambda: self._finish(fetch, outcome))

    def _receive(self, fetch: Fetch) -> Prefilled:
        """Returns only if every position has arrived, once and in order."""
        job = fetch.job
        position, end = job.start, len(job.token_ids) - 1
        for item in fetch.transfer:
            if fetch.cancelled:
                break
            if isinstance(item, Prefilled):
                if position == end and len(item.prompt_scores) == (job.prompt_logprobs is not None) * end:
                    return item
                break
            if (item.start, item.stop) != (position, min(position + BLOCK_TOKENS, end)) or position == end:
                raise Unavailable(f"prefill sent the KV of {item.start} to {item.stop}, not of {position} on")
            self._room.acquire()
            try:
                staged = self._runner.stage(item.layers)
            except BaseException:
                self._room.release()
                raise
            self._errand(functools.partial(self._insert, fetch, dataclasses.replace(item, layers=()), staged))
            position = item.stop
        raise Unavailable(f"prefill ended incomplete, with the KV of {position} of {end} tokens")

    def _insert(self, fetch: Fetch, block: KVBlock, staged: Any) -> None:
        self._room.release()
        if fetch.wanted:
            self._runner.insert(fetch.pages, block.start, block.stop, staged)

    def _finish(self, fetch: Fetch, outcome: Prefilled | Exception) -> None:
        sequence, wanted = fetch.sequence, fetch.wanted
        fetch.cancel()
        if not wanted:
            return
        if isinstance(outcome, Exception):
            self._fail(sequence, outcome)
            return
        if sequence.last_step < 0:  # what the prefill side found is what saved the work
            sequence.cached_tokens = outcome.cached_tokens
        if outcome.prompt_scores:
            sequence.prompt_scores, sequence.scored = list(outcome.prompt_scores), len(outcome.prompt_scores)
        self._scheduler.arrived(sequence)
