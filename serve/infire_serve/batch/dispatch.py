"""Keeps many rows in flight. An overload or an outage says nothing about a row, so it is sent again."""

import asyncio
import collections
import heapq
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from infire_jax.errors import Overloaded, Unavailable
from infire_serve.batch.answers import read_answer
from infire_serve.batch.rows import Row
from infire_serve.batch.targets import Answer

logger = logging.getLogger("infire_jax")

FIRST_CONTACT_SECONDS = 5.0  # an address that has never answered is more likely wrong than down
MOST_HELD_BYTES = 2**26  # of the rows that are in flight or wait for another try, at which no new one starts
REFUSALS_TO_GO_FIRST = 3
_PAUSE_SECONDS = (0.05, 5.0)
_WIDENING = 0.25  # rows more in flight for each that is answered, after an overload


class _Backlog:
    """Chooses the row to send next: the earliest that was refused, or else a new one.

    A row that needs much of the server may be refused for as long as small ones keep that busy. So after
    `REFUSALS_TO_GO_FIRST` overloads, no later row is sent until it has its answer.
    """

    def __init__(self, rows: Iterator[Row]) -> None:
        self._rows = rows
        self._again: list[tuple[int, Row]] = []  # a heap, by line
        self._overloads: collections.Counter[int] = collections.Counter()  # by line, of unanswered rows
        self._starving: set[int] = set()
        self._held_bytes = 0

    def take(self) -> tuple[Row, bool] | None:
        """A row that may be sent now, and whether it was refused before."""
        if self._again:
            allowed = not self._starving or self._again[0][0] <= min(self._starving)
            return (heapq.heappop(self._again)[1], True) if allowed else None
        if self._starving or self._held_bytes >= MOST_HELD_BYTES or not (row := next(self._rows, None)):
            return None
        self._held_bytes += _size(row)
        return row, False

    def put_back(self, row: Row, overloaded: bool) -> None:
        heapq.heappush(self._again, (row.line, row))
        self._overloads[row.line] += overloaded
        if self._overloads[row.line] >= REFUSALS_TO_GO_FIRST:
            self._starving.add(row.line)

    def finish(self, row: Row) -> None:
        self._held_bytes -= _size(row)
        self._starving.discard(row.line)
        self._overloads.pop(row.line, None)


def _size(row: Row) -> int:
    return len(row.body) + len((row.custom_id or "").encode())  # the body is ASCII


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
        # A task gives its answer as bytes, so that only one is parsed at a time.
        running: dict[asyncio.Task[tuple[int, bytes]], Row] = {}
        finished: asyncio.Queue[asyncio.Task[tuple[int, bytes]]] = asyncio.Queue()
        backlog = _Backlog(rows)
        try:
            while True:
                while len(running) < int(self._window) and (taken := backlog.take()):
                    task = asyncio.create_task(self._attempt(*taken))
                    task.add_done_callback(finished.put_nowait)
                    running[task] = taken[0]
                if not running:
                    return
                row = running.pop(task := await finished.get())
                try:
                    status, body = read_answer(*task.result())
                except Unavailable as error:
                    backlog.put_back(row, isinstance(error, Overloaded))
                    self._on_refusal(error, len(running))
                else:
                    backlog.finish(row)
                    record(row, status, body)
                    self._on_answer(status)
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _attempt(self, row: Row, again: bool) -> tuple[int, bytes]:
        if again and self._refused_since is not None:
            shortest, longest = _PAUSE_SECONDS
            await asyncio.sleep(min(max((time.monotonic() - self._refused_since) / 2, shortest), longest))
        answered = await self._answer(row)
        self._contacted = True
        return answered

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
