"""The engine's thread. It alone touches the scheduler and the page tables; others send it errands."""

import logging
import queue
import threading
from collections import deque
from collections.abc import Callable

from infire_jax.engine.contract import EngineStats, Request, Sink, TokenEvent
from infire_jax.engine.flight import Flight
from infire_jax.engine.penalties import Penalties
from infire_jax.engine.pipeline import Pipeline
from infire_jax.engine.sampler import BROKEN
from infire_jax.engine.scheduler import Scheduler
from infire_jax.engine.sequence import Sequence
from infire_jax.errors import CheckpointError, Unavailable

log = logging.getLogger("infire_jax")


class Ticket:
    def __init__(self, loop: "Loop", sequences: list[Sequence]) -> None:
        self._loop, self._sequences = loop, sequences

    def cancel(self, index: int | None = None) -> None:
        self._loop.cancel(self._sequences if index is None else [self._sequences[index]])


class Loop:
    def __init__(self, scheduler: Scheduler, pipeline: Pipeline) -> None:
        self.failure: Exception | None = None
        self._scheduler, self._pipeline = scheduler, pipeline
        self._penalties = Penalties()
        self._in_flight: deque[Flight] = deque()
        self._errands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._door = threading.Lock()  # no request slips in after the last errand is run
        self._open = True
        self._thread = threading.Thread(target=self._run, name="infire-engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request, sink: Sink) -> Ticket:
        sequences = [Sequence(request, index, sink) for index in range(request.sampling.n)]
        with self._door:
            if not self._open:
                raise self._unavailable()
            self._errands.put(lambda: [self._scheduler.add(sequence) for sequence in sequences])
        return Ticket(self, sequences)

    def cancel(self, sequences: list[Sequence]) -> None:
        self._errands.put(lambda: [self._scheduler.remove(sequence) for sequence in sequences])

    def stats(self) -> EngineStats:
        scheduler, allocator = self._scheduler, self._scheduler.allocator
        return EngineStats(
            len(scheduler.running),
            len(scheduler.waiting),
            allocator.in_use,
            allocator.pages,
            scheduler.preemptions,
        )

    def stop(self) -> None:
        self._open = False
        self._errands.put(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        try:
            busy = False
            while self._open:
                self._run_errands(wait=not busy)
                busy = self._step()
        except Exception as error:
            log.exception("the engine stopped")
            self.failure = error
        with self._door:
            self._open = False
        self._run_errands(wait=False)
        while sequence := next(iter(self._scheduler.running or self._scheduler.waiting), None):
            self._fail(sequence, self._unavailable())
        self._in_flight.clear()
        del self._pipeline

    def _run_errands(self, wait: bool) -> None:
        if wait:
            self._errands.get()()
        for _ in range(self._errands.qsize()):
            self._errands.get()()

    def _step(self) -> bool:
        """Launch a step before reading the oldest one, so that the devices work while the host does."""
        in_flight = self._in_flight
        step = self._scheduler.plan([flight.step for flight in in_flight])
        if step is None and not in_flight:
            return False
        flight = step and Flight(self._pipeline, step, in_flight[0] if in_flight else None)
        if flight is None or flight.feeds_on_oldest or len(in_flight) >= self._scheduler.limits.stages:
            self._land(in_flight.popleft())
        if flight is not None:
            flight.sample(self._penalties)
            in_flight.append(flight)
        return True

    def _land(self, flight: Flight) -> None:
        for sequence, token, score in flight.read():
            if sequence.ended:  # it stopped or was cancelled after this step was launched
                continue
            if token == BROKEN:
                self._fail(
                    sequence,
                    CheckpointError("the model's logits are NaN or infinite; its weights may be damaged"),
                )
                continue
            event = (
                sequence.advance(token, score)
                if sequence.sampling.max_tokens
                else sequence.advance(None, None)
            )
            if event.finish_reason:
                self._scheduler.remove(sequence)
            self._deliver(sequence, event)

    def _deliver(self, sequence: Sequence, event: TokenEvent | Exception) -> None:
        try:
            sequence.sink(event)
        except Exception as error:
            log.exception("request %s could not take its tokens", sequence.request.request_id)
            if not isinstance(event, Exception):
                self._fail(sequence, error)

    def _fail(self, failed: Sequence, error: Exception) -> None:
        """End all samples of its request."""
        for sequence in [*self._scheduler.running, *self._scheduler.waiting]:
            if sequence.request is failed.request and sequence.sink is failed.sink:
                self._scheduler.remove(sequence)
        self._deliver(failed, error)

    def _unavailable(self) -> Unavailable:
        return Unavailable(f"the engine failed: {self.failure}" if self.failure else "the engine was closed")
