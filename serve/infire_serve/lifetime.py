"""How a serving command stops."""

import contextlib
import logging
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

logger = logging.getLogger("infire_jax")

CLOSING_SECONDS = 20.0
_RETRY_SECONDS = 0.02
_FRAGILE_PACKAGES = frozenset({"importlib", "jax", "jaxlib", "tqdm", "weakref", "_weakrefset"})


class StopSignals:
    """SIGINT and SIGTERM unwind the main thread, whether it is loading, compiling or waiting.

    To exit on the spot would leave partial downloads and cache entries behind. Signals are also remembered,
    in case a library swallows the exception or turns it into another.
    """

    def __init__(self) -> None:
        self.received = False
        self.instead: Callable[[], object] | None = None  # what the next signal does, in place of that
        self._postponed = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    def _handle(self, _: int, frame: FrameType | None) -> None:
        if instead := self.instead:
            self.instead = None
            threading.Thread(target=instead, daemon=True).start()  # the main one may hold a lock it needs
            return
        self.received = True
        self._unwind(frame)

    def _unwind(self, frame: FrameType | None) -> None:
        if frame is None or not _is_fragile(frame):
            self.stop_retrying()
            raise KeyboardInterrupt
        self._postponed = True
        signal.signal(signal.SIGALRM, self._retry)
        signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)

    def _retry(self, _: int, frame: FrameType | None) -> None:
        if self._postponed:
            self._unwind(frame)

    def stop_retrying(self) -> None:
        if self._postponed:
            self._postponed = False
            signal.setitimer(signal.ITIMER_REAL, 0)

    def wait(self, until: Callable[[], bool] = lambda: False) -> None:
        while not until():
            if self.received:
                self._unwind(None)
            time.sleep(0.2)  # Python sees a signal that another thread took only when this one wakes


def _is_fragile(frame: FrameType) -> bool:
    """Whether an exception raised here might do harm, or not arrive.

    jaxlib aborts the process on one while it is imported, and Python discards one from a finalizer or from
    JAX's garbage-collection hook. A half-built progress bar prints a traceback when it is collected.
    """
    return any(
        each.f_code.co_name == "__del__"
        or each.f_globals.get("__name__", "").partition(".")[0] in _FRAGILE_PACKAGES
        for each, _ in traceback.walk_stack(frame)
    )


@contextlib.contextmanager
def until_stopped() -> Iterator[StopSignals]:
    signals = StopSignals()
    try:
        yield signals
    except (KeyboardInterrupt, Exception):
        if not signals.received:
            raise
    finally:
        signals.stop_retrying()
    logger.info("stopped")


def close_or_exit(close: Callable[[], None]) -> None:
    """An engine that is stuck cannot be closed, nor could the interpreter end in good order."""

    def give_up() -> None:
        logger.error("the engine did not stop within %g s; exiting without it", CLOSING_SECONDS)
        time.sleep(0.2)  # for the log's thread
        os._exit(1)

    timer = threading.Timer(CLOSING_SECONDS, give_up)
    timer.daemon = True
    timer.start()
    close()
    timer.cancel()
