"""Guards the engine for all entry points: bounds the queue, drains it, and notices a stuck engine."""

import logging
import threading
from collections.abc import Callable

from infire_jax.contracts.engine import EngineInfo, EngineStats, Request, RequestHandle, Sink, TokenEngine
from infire_jax.errors import Overloaded, Unavailable
from infire_serve.operations.metrics import Metrics
from infire_serve.operations.record import Record

logger = logging.getLogger("infire_jax")


class Supervisor:
    """A `TokenEngine` around another. Safe from any thread."""

    def __init__(self, engine: TokenEngine, metrics: Metrics, most_open: int, stall_seconds: float) -> None:
        self._engine, self._metrics, self._most = engine, metrics, most_open
        self._stall_seconds = stall_seconds
        self._open: set[Record] = set()
        self._lock = threading.Lock()
        self._stall: str | None = None
        self.draining = False

    @property
    def info(self) -> EngineInfo:
        return self._engine.info

    @property
    def failure(self) -> Exception | None:
        if self.draining:
            return Unavailable("the server is shutting down")
        return self._engine.failure or (Unavailable(self._stall) if self._stall else None)

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def submit(self, request: Request, sink: Sink) -> RequestHandle:
        return self.admit(request, sink, lambda take: self._engine.submit(request, take))

    def admit(self, request: Request, sink: Sink, start: Callable[[Sink], RequestHandle]) -> Record:
        """Admit a request, which `start` submits to the engine with the sink that it is given."""
        record = Record(request, sink, self._metrics, self._forget)
        try:
            with self._lock:
                self._check_room()
                self._open.add(record)
            record.attach(start(record.take))
        except Exception as error:
            self._forget(record)
            logger.info("request %s: refused (%s)", request.request_id, type(error).__name__)
            raise
        return record

    def watch(self) -> None:
        """Fail a stuck engine's requests; if it moves again, it serves. Call it often, from one thread."""
        if self._engine.stats().stalled_seconds <= self._stall_seconds:
            self._stall = None
        else:
            self._stall = f"the engine has made no progress for {self._stall_seconds:g} s (--stall-seconds)"
            self.fail_all(self._stall)

    def fail_all(self, reason: str) -> None:
        with self._lock:
            records = list(self._open)
        for record in records:
            record.fail(Unavailable(reason))

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def warm_up(self) -> None:
        self._engine.warm_up()

    def close(self) -> None:
        self._engine.close()

    def _check_room(self) -> None:
        if self.draining or self._stall:  # an engine that has failed says so itself
            raise Unavailable(str(self.failure))
        if len(self._open) >= self._most:
            self._metrics.refused.inc()
            raise Overloaded(f"the server has {self._most} open requests, its --max-open-requests")

    def _forget(self, record: Record) -> None:
        with self._lock:
            self._open.discard(record)
