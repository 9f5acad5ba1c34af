"""A server's log. It never holds up a request, and never shows one's text."""

import contextlib
import logging
import os
import queue
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

BACKLOG_LINES = 10_000
FLUSH_SECONDS = 2.0
_LIBRARIES = ("aiohttp", "asyncio", "grpc")


class _Discreet(logging.Formatter):
    """Formats a traceback without the exceptions' messages, which may quote a request."""

    def formatException(self, info: Any) -> str:
        parts, error, seen = [], info[1], set()
        while error is not None and id(error) not in seen:
            seen.add(id(error))
            frames = "".join(traceback.format_tb(error.__traceback__))
            parts.append(f"Traceback (most recent call last):\n{frames}{type(error).__qualname__}")
            error = error.__cause__ or error.__context__
        return "\nwhich led to\n".join(reversed(parts))

    def format(self, record: logging.LogRecord) -> str:
        record.exc_text = None  # another handler may have left the whole text there
        if record.name == "asyncio":  # it goes on to show the task, with its exception
            record.msg, record.args = record.getMessage().partition("\n")[0], None
        return super().format(record)


class _Background(logging.Handler):
    """Writes the log on a thread, since the engine's thread must not wait for a pipe that nobody reads."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(_Discreet("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._dropped = 0
        self._writer = threading.Thread(target=self._write, name="log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= BACKLOG_LINES:
            self._dropped += 1
            return
        if self._dropped:
            self._lines.put(f"{self._dropped} lines were dropped, since the log was not read\n")
            self._dropped = 0
        self._lines.put(self.format(record) + "\n")

    def finish(self) -> None:
        self._lines.put(None)
        self._writer.join(FLUSH_SECONDS)

    def _write(self) -> None:
        stream = sys.stderr
        with contextlib.suppress(OSError, ValueError):
            # A stream of its own where it can be had, since the interpreter needs stderr's lock to exit.
            stream = os.fdopen(stream.fileno(), "w", errors="backslashreplace", closefd=False)
        for line in iter(self._lines.get, None):
            with contextlib.suppress(OSError):
                stream.write(line)
                stream.flush()


@contextlib.contextmanager
def server_log(level: str) -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("infire_jax", *_LIBRARIES)]
    before = [(each.handlers, each.propagate, each.level) for each in loggers]
    handler = _Background()
    for each in loggers:
        each.handlers, each.propagate = [handler], False
    loggers[0].setLevel(level.upper())
    try:
        yield
    finally:
        handler.finish()
        for each, (handlers, propagate, old_level) in zip(loggers, before, strict=True):
            each.handlers, each.propagate = handlers, propagate
            each.setLevel(old_level)
