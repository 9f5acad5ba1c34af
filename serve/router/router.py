"""The router as a `TokenEngine`, so that every front door serves it as it does a single engine."""

import asyncio
import contextlib
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from infire_jax.engine.contract import EngineInfo, EngineStats, Request, Sink, Ticket
from infire_jax.errors import ConfigError, Overloaded, Unavailable
from serve.router.fleet import Fleet
from serve.router.relay import Relay


class Router:
    """It works while `run` does, and takes requests once `fleet.assembled` is done."""

    def __init__(self, prefill: Sequence[str], decode: Sequence[str], max_open_requests: int) -> None:
        if max_open_requests < 1:
            raise ConfigError(f"--max-open-requests must be at least 1, not {max_open_requests}")
        self.fleet, self._most = Fleet(prefill, decode), max_open_requests
        self._open: set[Relay] = set()
        self._task: asyncio.Task[None] | None = None
        self._closed = False
        self._lock = threading.Lock()

    @property
    def info(self) -> EngineInfo:
        return self.fleet.info

    @property
    def failure(self) -> Exception | None:
        return Unavailable("the router has stopped") if self._closed else self.fleet.failure

    async def run(self) -> None:
        self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
        with tempfile.TemporaryDirectory(prefix="infire-route-") as folder:
            try:
                await self.fleet.follow(Path(folder))
            finally:
                with self._lock:
                    self._closed, relays = True, list(self._open)
                for relay in relays:
                    relay.fail(Unavailable("the router has stopped"))
                await self.fleet.close()

    def submit(self, request: Request, sink: Sink) -> Ticket:
        with self._lock:
            if failure := self.failure:
                raise failure
            if len(self._open) >= self._most:
                raise Overloaded(f"the router has {self._most} open requests, its --max-open-requests")
            relay = Relay(request, sink, self.fleet, self._loop, self._forget)
            self._open.add(relay)
            self._loop.call_soon_threadsafe(relay.start)
        return relay

    def stats(self) -> EngineStats:
        """A sample waits until its first token. The pages are the workers', and show in their status."""
        with self._lock:
            begun = [bool(tokens) for relay in self._open for tokens in list(relay.tokens.values())]
        return EngineStats(sum(begun), len(begun) - sum(begun), pages_in_use=0, pages=0, preemptions=0)

    def warm_up(self) -> None:
        """Waits for workers, which compile before they report that they serve."""
        self.fleet.assembled.result()

    def close(self) -> None:
        if self._task and not self._closed:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._task.cancel)

    def _forget(self, relay: Relay) -> None:
        with self._lock:
            self._open.discard(relay)
