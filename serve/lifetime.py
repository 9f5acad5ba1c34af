"""Where a serving command listens, and how it stops."""

import argparse
import contextlib
import logging
import signal
import time
from collections.abc import Callable, Iterator

logger = logging.getLogger("infire_jax")


def add_listening_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host", default="127.0.0.1", metavar="H", help="the address to listen on (default: %(default)s)"
    )
    parser.add_argument(
        "--grpc-port", type=int, default=50051, metavar="P", help="0 takes a free one (default: %(default)s)"
    )


class StopSignals:
    """SIGINT and SIGTERM unwind the main thread, whether it is loading, compiling or waiting.

    They are also remembered, since an exception can get lost: JAX's garbage-collection hook swallows it,
    and an extension module that is being imported turns it into another.
    """

    def __init__(self) -> None:
        self.received = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    def _handle(self, *_: object) -> None:
        self.received = True
        raise KeyboardInterrupt

    def wait(self, until: Callable[[], bool] = lambda: False) -> None:
        while not until():
            if self.received:
                raise KeyboardInterrupt
            time.sleep(0.2)  # Python sees a signal that another thread took only when this one wakes


@contextlib.contextmanager
def until_stopped() -> Iterator[StopSignals]:
    signals = StopSignals()
    try:
        yield signals
    except (KeyboardInterrupt, Exception):
        if not signals.received:
            raise
    logger.info("stopped")
