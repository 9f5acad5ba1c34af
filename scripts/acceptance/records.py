"""A result: a flat dictionary with `check`, `ok`, and either figures or an `error`."""

from collections.abc import Callable
from typing import Any, TypeAlias

from infire_jax.kernels.checks import KernelFault

Record: TypeAlias = dict[str, Any]


def attempt(check: str, run: Callable[..., Record | None], *arguments: Any) -> Record:
    """The record of one check. A kernel's fault fails that check, and the others go on."""
    try:
        return {"check": check, "ok": True} | (run(*arguments) or {})
    except KernelFault as fault:
        return {"check": check, "ok": False, "error": str(fault)}
