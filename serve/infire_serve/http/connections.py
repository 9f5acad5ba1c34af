"""Counts the HTTP connections, and closes those on which the caller neither sends a request nor reads."""

import asyncio
import contextlib
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import cast

from aiohttp import web

logger = logging.getLogger("infire_jax")

WRITE_BYTES = 2**16
SPARE = 64  # connections that no request may hold, so that probes and refusals always find one


class Connections:
    """A factory of protocols around aiohttp's, which has no limit and does not time a request's headers.

    At the limit a new connection takes the place of the one that has been idle longest.
    """

    def __init__(self, inner: Callable[[], asyncio.Protocol], most: int, idle_seconds: float) -> None:
        self._inner, self._most, self.idle_seconds = inner, most, idle_seconds
        self.open: set[_Connection] = set()
        self.idle: OrderedDict[_Connection, None] = OrderedDict()

    def __call__(self) -> asyncio.Protocol:
        return _Connection(self, self._inner())

    @property
    def crowded(self) -> bool:
        """Whether requests hold all connections but the spare ones."""
        return len(self.open) - len(self.idle) > self._most - min(SPARE, self._most // 2)

    def make_room(self) -> None:
        if len(self.open) > self._most:
            logger.info("an HTTP connection was closed, since --max-connections (%d) are open", self._most)
            next(iter(self.idle)).abort()


@contextlib.contextmanager
def in_use(request: web.Request) -> Iterator[None]:
    """Keep a request's connection from counting as idle."""
    connection = cast(_Connection, request.transport.get_protocol()) if request.transport else None
    if connection:
        connection.change(busy=True)
    try:
        yield
    finally:
        if connection:
            connection.change(busy=False)


class _Connection(asyncio.Protocol):
    def __init__(self, connections: Connections, inner: asyncio.Protocol) -> None:
        self._connections, self._inner = connections, inner
        self._busy = self._blocked = False
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(WRITE_BYTES)
        self._inner.connection_made(transport)
        self._connections.open.add(self)
        self.change(busy=False)
        self._connections.make_room()

    def data_received(self, data: bytes) -> None:
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._blocked = True
        self._restart_timer()
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._blocked = False
        self._restart_timer()
        self._inner.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self._forget()
        self._inner.connection_lost(error)

    def change(self, busy: bool) -> None:
        self._busy = busy
        self._connections.idle.pop(self, None)
        if not busy and self in self._connections.open:
            self._connections.idle[self] = None
        self._restart_timer()

    def abort(self) -> None:
        self._forget()
        self._transport.abort()

    def _forget(self) -> None:
        self._connections.open.discard(self)
        self.change(busy=False)

    def _restart_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        if self in self._connections.open and (self._blocked or not self._busy):
            unsent, seconds = self._transport.get_write_buffer_size(), self._connections.idle_seconds
            self._timer = asyncio.get_running_loop().call_later(seconds, self._expire, unsent)

    def _expire(self, unsent: int) -> None:
        if self._transport.get_write_buffer_size() < unsent:  # the caller reads, however slowly
            self._restart_timer()
        else:
            self.abort()
