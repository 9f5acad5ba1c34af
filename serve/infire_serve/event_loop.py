"""How the engine's thread, or gRPC's, reaches an event loop."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any


def call_on(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *arguments: Any) -> None:
    """Call a function on a loop, from any thread. Once the loop has closed, nothing is called."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(function, *arguments)
