"""When each stage worked."""

import logging
import threading
import time
from collections import deque

from infire_jax.contracts.engine import Span
from infire_jax.distributed.messages import sendable

logger = logging.getLogger("infire_jax")

KEPT_SPANS = 4096
REPORT_SECONDS = 30

sendable(Span)


class Timeline:
    """The stages' spans, safe from any thread. With a `title`, it logs now and then how busy they are."""

    def __init__(self, stages: int, title: str | None) -> None:
        self.busy_seconds = [0.0] * stages
        self._title, self._lock = title, threading.Lock()
        self._spans: deque[Span] = deque(maxlen=KEPT_SPANS)
        self._reported: tuple[float, list[float]] | None = None

    def add(self, span: Span) -> None:
        with self._lock:
            now = time.monotonic()
            since, before = self._reported = self._reported or (now - span.seconds, list(self.busy_seconds))
            self._spans.append(span)
            self.busy_seconds[span.stage] += span.seconds
            if self._title and now - since >= REPORT_SECONDS:
                shares = (
                    (busy - then) / (now - since)
                    for busy, then in zip(self.busy_seconds, before, strict=True)
                )
                listed = ", ".join(f"{min(share, 1):.0%}" for share in shares)
                logger.info("%s busy over the last %.0f s: %s", self._title, now - since, listed)
                self._reported = None

    def spans(self) -> list[Span]:
        with self._lock:
            return list(self._spans)
