"""Counts the programs that this process asks XLA for, as JAX itself reports them."""

import functools
import threading

_EVENT = "/jax/core/compile/backend_compile_duration"  # also of a program that the disk cache supplies

_count, _lock = 0, threading.Lock()


@functools.cache
def start_counting() -> None:
    from jax import monitoring  # not at the top, since a router has no JAX

    monitoring.register_event_duration_secs_listener(_on_event)


def compilations() -> int:
    return _count


def _on_event(event: str, duration_secs: float, **_: str | int) -> None:
    global _count
    if event == _EVENT:
        with _lock:
            _count += 1
