"""The text that ends a run, for a bug report. It imports no JAX, and names no host, user or card's serial."""

import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

PACKAGES = re.compile(r"jax|jaxlib|jax.cuda\d+.plugin|flax|numpy|nvidia.(nccl|cuda.nvcc|cuda.runtime).*")
SETTINGS = re.compile(r"XLA_(PYTHON_)?CLIENT_\w+|XLA_FLAGS|JAX_PLATFORMS|NCCL_(NVLS_ENABLE|ALGO|PROTO)")
IN_FULL = ("engine", "serving", "collective")  # the other parts have a line for every shape and batch


def line(record: dict[str, Any]) -> str:
    verdict = "skip" if "skipped" in record else "ok  " if record["ok"] else "FAIL"
    figures = "  ".join(
        f"{key}={value}" for key, value in record.items() if key not in ("part", "check", "ok")
    )
    return f"{verdict}  {record['check']:44}  {figures}".rstrip()


def tally(records: Sequence[dict[str, Any]]) -> str:
    failed, skipped = sum(not each["ok"] for each in records), sum("skipped" in each for each in records)
    return f"{len(records) - failed - skipped} passed, {skipped} skipped and {failed} failed"


def summary(records: Sequence[dict[str, Any]], warnings: Sequence[str]) -> Iterator[str]:
    commit = output_of("git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty")
    yield f"infire-jax {commit or 'of an unknown commit'}, Python {platform.python_version()}"
    yield f"{platform.system()} {platform.release()}, {platform.machine()}, {os.cpu_count()} cores"
    # The first on the path is the one that is imported.
    found = {each.name: each.version for each in reversed(list(importlib.metadata.distributions()))}
    yield ", ".join(
        f"{name} {found[name]}" for name in sorted(filter(PACKAGES.fullmatch, filter(None, found)))
    )
    fields = "name,driver_version,memory.total,memory.used,power.limit"
    cards = output_of("nvidia-smi", f"--query-gpu={fields}", "--format=csv")
    yield cards or "nvidia-smi lists no card"
    yield from (f"{name}={value}" for name, value in sorted(os.environ.items()) if SETTINGS.fullmatch(name))
    for part in dict.fromkeys(each["part"] for each in records):
        own = [each for each in records if each["part"] == part]
        yield f"\n{part}: {tally(own)}"
        yield from (line(each) for each in own if part in IN_FULL or "skipped" in each or not each["ok"])
    if warnings:
        yield "\nwarnings:"
        yield from dict.fromkeys(warnings)


def output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""
