"""One request in the router. It keeps each sample's tokens, so that another decode worker can go on."""

import asyncio
import dataclasses
import functools
import itertools
import logging
import secrets
from collections.abc import Callable

from infire_jax.contracts.engine import Request, Sink, TokenEvent
from infire_jax.errors import InfireError, Overloaded, Unavailable
from infire_serve.event_loop import call_on
from infire_serve.router.decode_attempt import DecodeAttempt, Full, Lost, Unsupplied
from infire_serve.router.pool import Member, Work, prefix_keys
from infire_serve.router.worker_registry import WorkerRegistry

logger = logging.getLogger("infire_jax")


class RoutedRequest:
    """A routed request's handle. All but `cancel` runs on `loop`; `on_end` is called exactly once."""

    def __init__(
        self,
        request: Request,
        sink: Sink,
        registry: WorkerRegistry,
        loop: asyncio.AbstractEventLoop,
        on_end: Callable[["RoutedRequest"], None],
    ) -> None:
        # A group, so that samples that are resumed one by one still share one turn.
        self._request = (
            request if request.group else dataclasses.replace(request, group=secrets.token_bytes(8))
        )
        self._sink, self._registry, self._loop, self._on_end = sink, registry, loop, on_end
        self.unfinished = set(range(request.sampling.n))
        self.tokens: dict[int, list[int]] = {}  # of the unfinished samples that have begun
        self.looked_up = self.found = 0  # prompt tokens, in the workers' prefix caches
        self._attempts: dict[asyncio.Task[None], DecodeAttempt] = {}

    def start(self) -> None:
        request = self._request
        self._keys = prefix_keys(request.prompt_ids, self._registry.identity.page_size, request.cache_scope)
        self._dispatch(range(self._request.sampling.n), [])  # together, so that they share the prompt's KV

    def cancel(self, index: int | None = None) -> None:
        call_on(self._loop, self._cancel, index)

    def fail(self, error: Exception) -> None:
        if self.unfinished:
            self._end()
            self._sink(error)

    def give_up_on(self, member: Member, fault: str) -> None:
        for attempt in self._attempts.values():
            if attempt.depends_on(member):
                attempt.give_up(fault)

    def _cancel(self, index: int | None) -> None:
        if index is None or self.unfinished == {index}:
            self._end()
        elif index in self.unfinished:
            self.unfinished.remove(index)
            self.tokens.pop(index, None)
            for attempt in self._attempts.values():
                attempt.cancel(index)

    def _end(self) -> None:
        if self.unfinished:
            self.unfinished, self.tokens = set(), {}
            self._on_end(self)
            for task in self._attempts:
                task.cancel()

    def _dispatch(self, samples: range, failed: list[Member]) -> None:
        if not self.unfinished:
            return
        whole, resumed = self._request, (*self._request.resumed, *self.tokens.get(samples.start, ()))
        sampling = dataclasses.replace(whole.sampling, n=len(samples))
        first_index, prompt = whole.first_index + samples.start, len(whole.prompt_ids)
        part = dataclasses.replace(whole, sampling=sampling, first_index=first_index, resumed=resumed)
        work = Work(prompt + len(resumed), prompt + sampling.max_tokens, self._keys, whole.session)
        try:
            worker, _ = self._registry.decode.choose(work, failed)
        except Unavailable as error:
            self.fail(error)
            return
        attempt = DecodeAttempt(self._registry, worker, part, samples, work)
        task = asyncio.create_task(attempt.run(self._on_event))
        task.add_done_callback(functools.partial(self._on_attempt_end, failed))
        self._attempts[task] = attempt

    def _on_event(self, event: TokenEvent) -> None:
        if event.index in self.unfinished:
            if event.index not in self.tokens:
                self.tokens[event.index] = []
                self.looked_up += len(self._request.prompt_ids)
                self.found += event.cached_tokens
            if event.finish_reason:
                self._cancel(event.index)
            elif event.token_id is not None:
                self.tokens[event.index].append(event.token_id)
            self._sink(event)

    def _on_attempt_end(self, failed: list[Member], task: asyncio.Task[None]) -> None:
        attempt = self._attempts.pop(task)
        attempt.close()
        error = Lost(attempt.fault) if task.cancelled() else task.exception()
        if isinstance(error, Lost):
            self._resume(attempt, [*(failed if attempt.in_vain else ()), attempt.worker], error)
        elif isinstance(error, Exception):
            if not isinstance(error, InfireError):
                logger.error("request %s failed", self._request.request_id, exc_info=error)
            self.fail(error)

    def _resume(self, attempt: DecodeAttempt, failed: list[Member], error: Lost) -> None:
        """Resume the samples that have begun one by one, as their tokens differ, and the rest together."""
        samples, pool = (
            [index for index in attempt.samples if index in self.unfinished],
            self._registry.decode,
        )
        if not samples:
            return
        if isinstance(error, Unsupplied | Full):
            trouble = "is full" if isinstance(error, Full) else "got no KV"
            what = f"the decode worker at {attempt.worker.address} {trouble}: {error}"
            hopeless = self._registry.failure or all(each.problem or each in failed for each in pool.members)
        else:
            what = f"the decode worker at {attempt.worker.address} was lost: {error}"
            hopeless = pool.failure or len(failed) > len(pool.members)
        logger.warning("request %s: %s", self._request.request_id, what)
        if hopeless:
            self.fail(Overloaded(what) if isinstance(error, Full) else Unavailable(what))
        for index in samples:
            if index in self.tokens:
                self._dispatch(range(index, index + 1), failed)
        unbegun = enumerate(index for index in samples if index not in self.tokens)
        for _, adjacent in itertools.groupby(unbegun, lambda pair: pair[1] - pair[0]):
            indexes = [index for _, index in adjacent]
            self._dispatch(range(indexes[0], indexes[-1] + 1), failed)
