"""A `TextEngine`'s results on an event loop. Cancelling the waiting task cancels the request."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator

from infire_jax.errors import Overloaded
from infire_jax.frontend.results import Result
from infire_jax.frontend.text_engine import TextEngine
from infire_jax.frontend.validator import Job
from infire_serve.event_loop import call_on

LAG_SECONDS = 60.0


async def complete(text_engine: TextEngine, job: Job) -> Result:
    with contextlib.closing(_Backlog(text_engine, job, stream=False)) as backlog:
        return await backlog.take()


async def stream(text_engine: TextEngine, job: Job) -> AsyncGenerator[Result, None]:
    """Yield a request's deltas. Raises `Overloaded` if the reader falls `LAG_SECONDS` behind."""
    with contextlib.closing(_Backlog(text_engine, job, stream=True)) as backlog:
        while True:
            delta = await backlog.take()
            yield delta
            if delta.usage:
                return


class _Backlog:
    """The deltas that a reader has not taken yet, kept for a short while since the engine never waits.

    All readers together thus cost no more memory than the engine fills in `LAG_SECONDS`.
    """

    def __init__(self, text_engine: TextEngine, job: Job, stream: bool) -> None:
        self._loop = asyncio.get_running_loop()
        self._outcomes: deque[tuple[float, Result | Exception]] = deque()  # each with when it is overdue
        self._filled = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False
        self._generation = text_engine.start(job, self._deliver, stream=stream)

    async def take(self) -> Result:
        while not self._outcomes:
            self._filled.clear()
            await self._filled.wait()
        _, outcome = self._outcomes.popleft()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def close(self) -> None:
        self._closed = True
        self._generation.cancel()
        self._outcomes.clear()
        if self._timer:
            self._timer.cancel()

    def _deliver(self, outcome: Result | Exception) -> None:
        call_on(self._loop, self._put, outcome)

    def _put(self, outcome: Result | Exception) -> None:
        if not self._closed:
            due = self._loop.time() + LAG_SECONDS
            self._outcomes.append((due, outcome))
            self._filled.set()
            self._timer = self._timer or self._loop.call_at(due, self._check)

    def _check(self) -> None:
        self._timer = None
        if not self._outcomes:
            return
        if (due := self._outcomes[0][0]) > self._loop.time():
            self._timer = self._loop.call_at(due, self._check)
            return
        self.close()
        self._outcomes.append((due, Overloaded(f"the stream's reader fell {LAG_SECONDS:g} s behind")))
