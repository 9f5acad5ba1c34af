"""Keeps many rows in flight. An overload or an outage says nothing about a row, so it is sent again."""

import asyncio
import collections
import json
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from infire_jax.errors import Overloaded, Unavailable
from infire_serve.batch.rows import Row
from infire_serve.batch.targets import Answer

logger = logging.getLogger("infire_jax")

FIRST_CONTACT_SECONDS = 5.0  # an address that has never answered is more likely wrong than down
_PAUSE_SECONDS = (0.05, 5.0)
_WIDENING = 0.25  # rows more in flight for each that is answered, after an overload


class Dispatcher:
    """Sends as many rows at once as the server has shown that it takes, and now and then tries one more.

    Args:
        most: Rows in flight.
        patience: Seconds of outage, after which `run` raises `Unavailable`.
    """

    def __init__(self, answer: Answer, most: int, patience: float) -> None:
        self._answer, self._most, self._patience = answer, most, patience
        self._window = float(most)
        self._refused_since: float | None = None  # each since the last answer
        self._down_since: float | None = None
        self._contacted = self._was_overloaded = False

    async def run(self, rows: Iterator[Row], record: Callable[[Row, int, dict[str, Any]], None]) -> None:
        running: dict[asyncio.Task[tuple[int, dict[str, Any]]], Row] = {}
        finished: asyncio.Queue[asyncio.Task[tuple[int, dict[str, Any]]]] = asyncio.Queue()
        again: collections.deque[Row] = collections.deque()
        try:
            while True:
                while len(running) < int(self._window) and (
                    row := again.popleft() if again else next(rows, None)
                ):
                    task = asyncio.create_task(self._attempt(row))
                    task.add_done_callback(finished.put_nowait)
                    running[task] = row
                if not running:
                    return
                row = running.pop(task := await finished.get())
                try:
                    status, body = task.result()
                except Unavailable as error:
                    again.append(row)
                    self._on_refusal(error, len(running))
                else:
                    record(row, status, body)
                    self._on_answer(status)
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _attempt(self, row: Row) -> tuple[int, dict[str, Any]]:
        if self._refused_since is not None:
            shortest, longest = _PAUSE_SECONDS
            await asyncio.sleep(min(max((time.monotonic() - self._refused_since) / 2, shortest), longest))
        status, data = await self._answer(row)
        self._contacted = True
        body = json.loads(data)
        if status in (429, 503):
            raise (Overloaded if status == 429 else Unavailable)(body["error"]["message"])
        return status, body

    def _on_answer(self, status: int) -> None:
        if status != 200:  # a router with no workers can still refuse a bad row
            return
        if self._down_since is not None:
            logger.info("the server answers again")
        self._refused_since = self._down_since = None
        self._window = min(self._most, self._window + _WIDENING)

    def _on_refusal(self, error: Unavailable, in_flight: int) -> None:
        now = time.monotonic()
        self._refused_since = self._refused_since or now
        if isinstance(error, Overloaded):
            if not self._was_overloaded:
                logger.info("sending fewer rows at once: %s", error)
            self._was_overloaded, self._down_since, self._window = True, None, max(1, in_flight)
            return
        patience = self._patience if self._contacted else min(self._patience, FIRST_CONTACT_SECONDS)
        if now - (self._down_since or now) >= patience:
            raise Unavailable(f"{error}; the rows so far are saved, and the same command goes on from there")
        if self._down_since is None:
            logger.warning("trying again for up to %g seconds: %s", patience, error)
            self._down_since = now
