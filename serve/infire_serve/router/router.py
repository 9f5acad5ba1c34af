"""The router as a `TokenEngine`, so that every front door serves it as it does a single engine."""

import asyncio
import dataclasses
import math
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from infire_jax.contracts.engine import EngineInfo, EngineStats, Request, Sink, Ticket
from infire_jax.errors import Unavailable
from infire_jax.rpc.credentials import Credentials
from infire_serve.event_loop import call_on
from infire_serve.operations.metrics import Readings
from infire_serve.router.pool import Member
from infire_serve.router.routed_request import Relay
from infire_serve.router.worker_registry import Fleet


class Router:
    """It works while `run` does, and takes requests once `fleet.assembled` is done.

    A worker whose engine is stuck ends its calls itself. One that is too stuck for that, but whose gRPC still
    answers pings, loses its requests after `patience` seconds of silence.
    """

    def __init__(
        self,
        prefill: Sequence[str],
        decode: Sequence[str],
        credentials: Credentials | None = None,
        patience: float = math.inf,
    ) -> None:
        self.fleet, self._patience = Fleet(prefill, decode, credentials or Credentials()), patience
        self._looked_up = self._found = 0  # by requests that have ended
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
                await self.fleet.follow(Path(folder), self._on_silence)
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
            relay = Relay(request, sink, self.fleet, self._loop, self._forget)
            self._open.add(relay)
            self._loop.call_soon_threadsafe(relay.start)
        return relay

    def stats(self) -> EngineStats:
        """A sample waits until its first token. The pages are the workers', and show in their status."""
        with self._lock:
            begun = [bool(tokens) for relay in self._open for tokens in list(relay.tokens.values())]
            return EngineStats(
                running=sum(begun),
                waiting=len(begun) - sum(begun),
                pages_in_use=0,
                pages=0,
                preemptions=0,
                prefix_cache_queries=self._looked_up + sum(relay.looked_up for relay in self._open),
                prefix_cache_hits=self._found + sum(relay.found for relay in self._open),
            )

    async def readings(self) -> Readings:
        """With what only the workers know, summed. KV counts once, where it arrives."""
        statuses = await self.fleet.statuses()
        stats = dataclasses.replace(
            self.stats(),
            pages_in_use=sum(status.pages_in_use for _, status, fresh in statuses if fresh),
            pages=sum(status.pages for _, status, fresh in statuses if fresh),
            preemptions=sum(status.preemptions for _, status, _ in statuses),
        )
        compilations = sum(status.compilations for _, status, _ in statuses)
        moved = sum(status.kv_bytes for member, status, _ in statuses if member in self.fleet.decode.members)
        return Readings(stats, self.info.memory.weight_bytes, compilations, moved)

    def warm_up(self) -> None:
        """Waits for workers, which compile before they report that they serve."""
        self.fleet.assembled.result()

    def close(self) -> None:
        if self._task and not self._closed:
            call_on(self._loop, self._task.cancel)

    def _on_silence(self, member: Member, seconds: float) -> None:
        if seconds > self._patience:
            with self._lock:
                relays = list(self._open)
            for relay in relays:
                relay.give_up_on(member, f"{member.address} has not answered for {seconds:.0f} s")

    def _forget(self, relay: Relay) -> None:
        with self._lock:
            self._looked_up, self._found = self._looked_up + relay.looked_up, self._found + relay.found
            self._open.discard(relay)
