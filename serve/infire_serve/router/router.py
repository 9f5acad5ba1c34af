"""The router as a `TokenEngine`, so that every entry point serves it as it does a single engine."""

import asyncio
import dataclasses
import math
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from infire_jax.contracts.engine import EngineInfo, EngineStats, Request, RequestHandle, Sink
from infire_jax.errors import Unavailable
from infire_jax.rpc.credentials import Credentials
from infire_serve.event_loop import call_on
from infire_serve.operations.metrics import Readings
from infire_serve.router.pool import Member
from infire_serve.router.routed_request import RoutedRequest
from infire_serve.router.worker_registry import WorkerRegistry


class Router:
    """Routes requests to workers while `run` runs, from when `registry.assembled` is done.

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
        self.registry, self._patience = (
            WorkerRegistry(prefill, decode, credentials or Credentials()),
            patience,
        )
        self._looked_up = self._found = 0  # by requests that have ended
        self._open: set[RoutedRequest] = set()
        self._task: asyncio.Task[None] | None = None
        self._closed = False
        self._lock = threading.Lock()

    @property
    def info(self) -> EngineInfo:
        return self.registry.info

    @property
    def failure(self) -> Exception | None:
        return Unavailable("the router has stopped") if self._closed else self.registry.failure

    async def run(self) -> None:
        self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
        with tempfile.TemporaryDirectory(prefix="infire-route-") as folder:
            try:
                await self.registry.follow(Path(folder), self._on_silence)
            finally:
                with self._lock:
                    self._closed, routed_requests = True, list(self._open)
                for routed in routed_requests:
                    routed.fail(Unavailable("the router has stopped"))
                await self.registry.close()

    def submit(self, request: Request, sink: Sink) -> RequestHandle:
        with self._lock:
            if failure := self.failure:
                raise failure
            routed = RoutedRequest(request, sink, self.registry, self._loop, self._forget)
            self._open.add(routed)
            call_on(self._loop, routed.start)
        return routed

    def stats(self) -> EngineStats:
        """The router's stats. A sample waits until its first token, and pages show in the workers' status."""
        with self._lock:
            begun = sum(len(routed.tokens) for routed in self._open)
            return EngineStats(
                running=begun,
                waiting=max(0, sum(len(routed.unfinished) for routed in self._open) - begun),
                pages_in_use=0,
                pages=0,
                preemptions=0,
                prefix_cache_queries=self._looked_up + sum(routed.looked_up for routed in self._open),
                prefix_cache_hits=self._found + sum(routed.found for routed in self._open),
            )

    async def readings(self) -> Readings:
        """The metrics, with what only the workers know summed. KV counts once, where it arrives."""
        statuses = await self.registry.statuses()
        stats = dataclasses.replace(
            self.stats(),
            pages_in_use=sum(status.pages_in_use for _, status, fresh in statuses if fresh),
            pages=sum(status.pages for _, status, fresh in statuses if fresh),
            preemptions=sum(status.preemptions for _, status, _ in statuses),
        )
        compilations = sum(status.compilations for _, status, _ in statuses)
        moved = sum(
            status.kv_bytes for member, status, _ in statuses if member in self.registry.decode.members
        )
        return Readings(stats, self.info.memory.weight_bytes, compilations, moved)

    def warm_up(self) -> None:
        """Wait for workers, which compile before they report that they serve."""
        self.registry.assembled.result()

    def close(self) -> None:
        if self._task and not self._closed:
            call_on(self._loop, self._task.cancel)

    def _on_silence(self, member: Member, seconds: float) -> None:
        if seconds > self._patience:
            with self._lock:
                routed_requests = list(self._open)
            for routed in routed_requests:
                routed.give_up_on(member, f"{member.address} has not answered for {seconds:.0f} s")

    def _forget(self, routed: RoutedRequest) -> None:
        with self._lock:
            self._looked_up, self._found = self._looked_up + routed.looked_up, self._found + routed.found
            self._open.discard(routed)
