"""A `TextEngine`'s results on an event loop."""

import asyncio
import functools
import time
from collections import deque
from collections.abc import Sequence
from typing import Self

from infire_jax.errors import Overloaded
from infire_jax.frontend.generation import Generation
from infire_jax.frontend.results import Result
from infire_jax.frontend.text_engine import TextEngine
from infire_jax.frontend.validator import Job
from infire_serve.event_loop import call_on
from infire_serve.operations.admission import Ticket

LAG_SECONDS = 60.0
MOST_AT_ONCE = 64  # results that a reader takes in one go


class Results:
    """Runs a request's jobs, one for each prompt, and yields lists of their results with the jobs' indexes.

    An error, or the end of the `with` block, cancels them all. The engine never waits for a reader, so what
    has not been taken is kept, for up to `LAG_SECONDS`: all readers together cost no more memory than the
    engine fills in that time.
    """

    def __init__(self, ticket: Ticket, text_engine: TextEngine, jobs: Sequence[Job], stream: bool) -> None:
        self._ticket, self._text_engine, self._stream = ticket, text_engine, stream
        self._loop = asyncio.get_running_loop()
        self._unstarted = deque(enumerate(jobs))
        self._running: dict[int, Generation] = {}
        self._outcomes: deque[tuple[float, int, Result | Exception]] = deque()  # each with when it is overdue
        self._waiter: asyncio.Future[None] | None = None
        self._waiting = self._lagged = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[tuple[int, Result]]:
        self._start_more()
        outcomes = self._outcomes
        while self._running and not outcomes:
            self._waiter, self._waiting = self._loop.create_future(), True
            if not outcomes:  # one may have come before there was a waiter to wake
                await self._waiter
        if self._lagged or (outcomes and self._stream and outcomes[0][0] < time.monotonic()):
            raise Overloaded(f"the stream's reader fell {LAG_SECONDS:g} s behind")
        taken: list[tuple[int, Result]] = []
        while outcomes and len(taken) < MOST_AT_ONCE:
            _, index, outcome = outcomes[0]
            if isinstance(outcome, Exception):
                if taken:
                    break
                raise outcome
            outcomes.popleft()
            taken.append((index, outcome))
            if outcome.usage:
                del self._running[index]
        if not taken:
            raise StopAsyncIteration
        return taken

    def _start_more(self) -> None:
        while self._unstarted:
            index, job = self._unstarted[0]
            if len(self._running) >= self._ticket.prompts_at_once(job.request.sampling.n):
                return
            self._unstarted.popleft()
            deliver = functools.partial(self._deliver, index)
            self._running[index] = self._text_engine.start(job, deliver, stream=self._stream)

    def _deliver(self, index: int, outcome: Result | Exception) -> None:
        """Keep an outcome, on the engine's thread."""
        now = time.monotonic()
        self._outcomes.append((now + LAG_SECONDS, index, outcome))
        if self._waiting:
            self._waiting = False
            call_on(self._loop, self._wake)
        elif self._stream and len(self._outcomes) % MOST_AT_ONCE == 0:
            call_on(self._loop, self._check_lag)

    def _check_lag(self) -> None:
        if self._outcomes and self._outcomes[0][0] < time.monotonic():
            self._lagged = True
            self._cancel()

    def _cancel(self) -> None:
        for generation in self._running.values():
            generation.cancel()
        for kept in (self._running, self._unstarted, self._outcomes):
            kept.clear()
        self._wake()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
