"""How the engine's thread, or gRPC's, reaches an event loop."""

import asyncio
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any


class _Mailbox:
    """Calls that wait for a loop. Waking it takes a system call, so all of a step's tokens share one."""

    def __init__(self) -> None:
        self.calls: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self.announced = False

    def open(self, loop: asyncio.AbstractEventLoop) -> None:
        self.announced = False
        for _ in range(len(self.calls)):
            function, arguments = self.calls.popleft()
            try:
                function(*arguments)
            except Exception as error:
                loop.call_exception_handler({"message": "a call from a thread failed", "exception": error})


_mailboxes: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Mailbox] = weakref.WeakKeyDictionary()


def call_on(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *arguments: Any) -> None:
    """Call a function on a loop, in order and from any thread. A closed loop calls nothing."""
    mailbox = _mailboxes.get(loop) or _mailboxes.setdefault(loop, _Mailbox())
    mailbox.calls.append((function, arguments))
    if not mailbox.announced:
        mailbox.announced = True
        try:
            loop.call_soon_threadsafe(mailbox.open, loop)
        except RuntimeError:
            _mailboxes.pop(loop, None)
