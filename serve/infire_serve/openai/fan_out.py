"""Runs the jobs of one request at once, one for each of its prompts."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncGenerator, Sequence

from infire_jax.errors import Overloaded
from infire_jax.frontend.results import Result
from infire_jax.frontend.text_engine import TextEngine
from infire_jax.frontend.validator import Job
from infire_serve import async_results

MAX_AT_ONCE = 256  # so that one list leaves room in the server's queue for other callers


async def results(
    text_engine: TextEngine, jobs: Sequence[Job], stream: bool
) -> AsyncGenerator[tuple[int, Result], None]:
    """Each job's deltas or its whole result, by its index. An error, or closing this, cancels them all."""
    waiting = collections.deque(enumerate(jobs))
    # Short, so that a slow reader's deltas pile up in `async_results`, which limits them.
    arrivals: asyncio.Queue[tuple[int, Result] | Exception] = asyncio.Queue(1)
    lanes = min(len(jobs), MAX_AT_ONCE)

    async def lane() -> None:
        nonlocal lanes
        while waiting:
            (index, job), begun = waiting.popleft(), False
            try:
                if not stream:
                    await arrivals.put((index, await async_results.complete(text_engine, job)))
                    continue
                async with contextlib.aclosing(async_results.stream(text_engine, job)) as deltas:
                    async for delta in deltas:
                        begun = True
                        await arrivals.put((index, delta))
            except Exception as error:
                # A list that is longer than the server's queue goes on in the lanes that got a place.
                if isinstance(error, Overloaded) and not begun and lanes > 1:
                    waiting.appendleft((index, job))
                else:
                    await arrivals.put(error)
                break
        lanes -= 1

    tasks = [asyncio.create_task(lane()) for _ in range(lanes)]
    try:
        unfinished = len(jobs)
        while unfinished:
            if isinstance(arrival := await arrivals.get(), Exception):
                raise arrival
            unfinished -= arrival[1].usage is not None
            yield arrival
    finally:
        for task in tasks:
            task.cancel()
