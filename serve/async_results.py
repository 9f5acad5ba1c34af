"""A `TextEngine`'s results on an event loop. Cancelling the waiting task cancels the request."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator

from infire_jax.frontend.results import Result
from infire_jax.frontend.text_engine import TextEngine
from infire_jax.frontend.validator import Job


async def complete(text_engine: TextEngine, job: Job) -> Result:
    with _running(text_engine, job, stream=False) as outcomes:
        return await _next(outcomes)


async def stream(text_engine: TextEngine, job: Job) -> AsyncGenerator[Result, None]:
    with _running(text_engine, job, stream=True) as outcomes:
        while True:
            delta = await _next(outcomes)
            yield delta
            if delta.usage:
                return


@contextlib.contextmanager
def _running(text_engine: TextEngine, job: Job, stream: bool) -> Iterator[asyncio.Queue[Result | Exception]]:
    # The queue has no limit, since the engine cannot wait for a reader. n times max_tokens bounds it.
    outcomes: asyncio.Queue[Result | Exception] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def deliver(outcome: Result | Exception) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            loop.call_soon_threadsafe(outcomes.put_nowait, outcome)

    generation = text_engine.start(job, deliver, stream=stream)
    try:
        yield outcomes
    finally:
        generation.cancel()


async def _next(outcomes: asyncio.Queue[Result | Exception]) -> Result:
    outcome = await outcomes.get()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
