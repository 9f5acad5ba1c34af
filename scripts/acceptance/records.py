"""A result: a flat dictionary with `check`, `ok`, and figures, an `error` or why it was `skipped`."""

from collections.abc import Callable
from typing import Any, TypeAlias

Record: TypeAlias = dict[str, Any]


def attempt(check: str, run: Callable[..., Record | None], *arguments: Any) -> Record:
    """The record of one check. A kernel's fault fails that check, and the others go on."""
    from infire_jax.kernels.checks import KernelFault  # here, so that `lacking` works without JAX

    try:
        return {"check": check, "ok": True} | (run(*arguments) or {})
    except KernelFault as fault:
        return {"check": check, "ok": False, "error": str(fault)}


def lacking(check: str, error: ModuleNotFoundError) -> Record:
    """The record of a check that lacks a package. A module of our own that is missing is a fault."""
    package = (error.name or "").partition(".")[0]
    if package.startswith(("infire", "unweight", "acceptance")):
        raise error
    return {"check": check, "ok": True, "skipped": f"the package {package} is not installed"}
