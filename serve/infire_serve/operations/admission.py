"""Bounds the requests that a server has open, from their first byte to the last byte of their reply.

A request is refused here or never: once it has a ticket, neither a full queue nor a drain ends it.
"""

import asyncio
import contextlib
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

from infire_jax.errors import Overloaded, Unavailable
from infire_serve.options import ServerOptions
from unweight.cgroups import cores

SMALL_BYTES = 2**16  # a request up to this size is not charged for its bytes, and waits for no large one
LARGE_THREADS = 2  # tokenizing takes many times a text's size in memory
QUICK_ITEMS = 4096  # of a reply, which take a few milliseconds to write
STALLED_SECONDS = 5.0  # after which an upload gives its place to a request that finds none
SAMPLES_OF_LISTS = 2048  # that lists have in the engine at once, shared among the open requests
LOADING = "the model is still loading"
SHUTTING_DOWN = "the server is shutting down"

_Value = TypeVar("_Value")


class TimedOut(Unavailable):
    """A caller has stopped sending its request."""


class _Budget:
    """An amount that callers share. With several keys, half of it is set aside for them in equal parts."""

    def __init__(self, most: int, keys: Sequence[str]) -> None:
        self._most, self._keys = most, set(keys)
        self._reserved = most // (2 * len(self._keys)) if keys else 0
        self.used: Counter[str] = Counter()

    def room(self, caller: str, used: Counter[str] | None = None) -> int:
        """How much more a caller may take: now, or if each had `used` so much."""
        used = self.used if used is None else used
        for_others = sum(max(0, self._reserved - used[key]) for key in self._keys if key != caller)
        return self._most - used.total() - for_others


class _Threads:
    """A thread pool in whose queue no key has more work than there are threads, so that keys take turns."""

    def __init__(self, count: int, keys: Sequence[str]) -> None:
        self.pool = ThreadPoolExecutor(count, "request")
        self._turns = {key: asyncio.Semaphore(count) for key in (*keys, "")}

    async def run(self, caller: str, work: Callable[[], _Value]) -> _Value:
        async with self._turns[caller]:
            return await asyncio.wrap_future(self.pool.submit(work))


class Admission:
    """The open requests of one server. Only its event loop changes them."""

    def __init__(self, options: ServerOptions) -> None:
        self.draining = False
        self._options, self._most = options, 0
        self._bytes = _Budget(options.max_open_mib * 2**20, options.keys)
        self._tickets: set[Ticket] = set()
        self._uploads: OrderedDict[Ticket, tuple[float, asyncio.Timeout]] = OrderedDict()
        self._small = _Threads(min(32, cores() + 4), options.keys)
        self._large = _Threads(LARGE_THREADS, options.keys)
        self._writing = _Threads(LARGE_THREADS, options.keys)

    @property
    def open_requests(self) -> int:
        return len(self._tickets)

    def open(self, most: int, on_refusal: Callable[[], object] = lambda: None) -> None:
        """Begin to admit up to `most` requests, once the model is ready."""
        self._places, self._room = _Budget(most, self._options.keys), asyncio.Semaphore(most)
        self._on_refusal = on_refusal
        self._most = most

    def admit(self, caller: str = "") -> "Ticket":
        """Give a ticket to the holder of an API key, or raise `Overloaded` or `Unavailable`."""
        self._refuse_if_closed()
        if not self._make_room(self._places, caller, 1):
            others = " (a part of which is kept for other keys)" if self.open_requests < self._most else ""
            raise self._overloaded(f"{self.open_requests} open requests, its --max-open-requests{others}")
        return Ticket(self, caller)

    @contextlib.asynccontextmanager
    async def in_turn(self) -> AsyncIterator[None]:
        """Wait for a place on a worker. A router has admitted this work, so it is not refused for load."""
        self._refuse_if_closed()
        async with self._room:
            self._refuse_if_closed()
            with Ticket(self, ""):
                yield

    def close(self) -> None:
        for threads in (self._small, self._large, self._writing):
            threads.pool.shutdown(wait=False, cancel_futures=True)

    def _refuse_if_closed(self) -> None:
        if self.draining or not self._most:
            raise Unavailable(SHUTTING_DOWN if self.draining else LOADING)

    def _make_room(self, budget: _Budget, caller: str, amount: int, spared: "Ticket | None" = None) -> bool:
        """Whether there is room, if need be at the cost of the oldest stalled uploads whose end gives any."""
        room, stalled = budget.room(caller), time.monotonic() - STALLED_SECONDS
        used, chosen = budget.used.copy(), []
        for ticket, (since, timeout) in self._uploads.items():
            if room >= amount or since > stalled:
                break
            used[ticket.caller] -= (held := 1 if budget is self._places else ticket._charged)
            if ticket is not spared and (more := budget.room(caller, used)) > room:
                room = more
                chosen.append((ticket, timeout))
            else:
                used[ticket.caller] += held
        for ticket, timeout in chosen if room >= amount else ():
            ticket.release()
            if not timeout.expired():
                timeout.reschedule(0)
        return room >= amount

    def _overloaded(self, what: str) -> Overloaded:
        self._on_refusal()
        return Overloaded(f"the server has {what}")


class Ticket:
    """One request's place and bytes, until its `with` block ends."""

    def __init__(self, admission: Admission, caller: str) -> None:
        self.caller, self.idle_seconds = caller, admission._options.idle_seconds
        self.released = False  # safe to read from any thread
        self._admission = admission
        self._size = self._charged = 0
        admission._tickets.add(self)
        admission._places.used[caller] += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def release(self) -> None:
        if not self.released:
            self.released, admission = True, self._admission
            admission._tickets.remove(self)
            admission._uploads.pop(self, None)
            admission._places.used[self.caller] -= 1
            admission._bytes.used[self.caller] -= self._charged

    @contextlib.asynccontextmanager
    async def uploading(self) -> AsyncIterator[None]:
        """Bound the wait for the request's bytes. Raises `TimedOut`."""
        uploads, began = self._admission._uploads, time.monotonic()
        try:
            async with asyncio.timeout(self.idle_seconds) as timeout:
                uploads[self] = began, timeout
                yield
            if not self.released:  # or it lost its place just as its last byte came
                return
        except TimeoutError:
            pass
        finally:
            uploads.pop(self, None)
        raise TimedOut(f"the request had not arrived in full after {time.monotonic() - began:.1f} s")

    def grow(self, size: int) -> None:
        """Count further bytes of the request, or raise `Overloaded`."""
        admission, self._size = self._admission, self._size + size
        if self._size > SMALL_BYTES and not self.released:
            more = self._size - self._charged
            if not admission._make_room(admission._bytes, self.caller, more, spared=self):
                raise admission._overloaded(
                    f"too many large requests open for its --max-open-mib ({admission._options.max_open_mib})"
                )
            admission._bytes.used[self.caller] += more
            self._charged = self._size

    async def run(self, work: Callable[[], _Value]) -> _Value:
        """Read the request on a thread. Work that has not begun is dropped if the caller leaves."""
        threads = self._admission._large if self._size > SMALL_BYTES else self._admission._small
        return await threads.run(self.caller, work)

    async def write(self, work: Callable[[], _Value], items: int) -> _Value:
        """Write a reply with so many tokens and scores: on a thread, if it would hold up the event loop."""
        return await self._admission._writing.run(self.caller, work) if items > QUICK_ITEMS else work()

    def prompts_at_once(self, n: int) -> int:
        """How many prompts of a list, with `n` samples each, may be in the engine now."""
        share = SAMPLES_OF_LISTS // max(1, self._admission.open_requests)
        return max(1, share // n)
