"""What the packages below the engine read of its options and its environment."""

import os
from pathlib import Path
from typing import Protocol


class KernelOptions(Protocol):
    """The options of `EngineConfig` that choose the weights' format and the kernels."""

    @property
    def weights(self) -> str: ...

    @property
    def kernels(self) -> str: ...

    @property
    def cpu_threads(self) -> int | None: ...


def cache_folder() -> Path:
    """The folder of compiled programs and tuning files."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "infire-jax")
