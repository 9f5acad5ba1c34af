"""Saves arrays as one Orbax checkpoint, making each only when its turn comes."""

import dataclasses
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp  # type: ignore[import-untyped]

from infire_jax.checkpoint.manifest import part_name


@dataclasses.dataclass(frozen=True)
class _Pending:
    """Stands in the tree for an array that does not exist yet."""


class _StreamingHandler(ocp.type_handlers.NumpyHandler):
    """An Orbax handler that writes ordinary NumPy leaves, but holds at most two and not the whole tree."""

    def __init__(self, arrays: Iterator[np.ndarray]) -> None:
        super().__init__(deepcopy_host_arrays=False)
        self._arrays = arrays

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> list[Any]:
        writing: Sequence[Any] = []
        for info in infos:
            try:
                array = next(self._arrays)
            finally:  # after an error too: the folder is about to be removed
                for future in writing:
                    future.result()
            writing = await super().serialize([array], [info])
            del array
        return list(writing)


def save_parts(folder: Path, arrays: Iterator[np.ndarray], count: int) -> None:
    """Save the parts as an Orbax checkpoint. Raises OSError when the disk refuses."""
    registry = ocp.type_handlers.create_type_handler_registry(
        (_Pending, _StreamingHandler(arrays)), (jax.Array, ocp.type_handlers.ArrayHandler())
    )
    # With no database and no compression, each array is one file of its own bytes, which readers rely on.
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False, use_zarr3=False, use_compression=False, type_handler_registry=registry
    )
    logger = logging.getLogger("absl")
    logger.addFilter(_is_news)
    try:
        with ocp.Checkpointer(handler) as checkpointer:
            checkpointer.save(folder, {part_name(index): _Pending() for index in range(count)})
    except ValueError as error:  # TensorStore's type for every failure
        if code := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise
    finally:
        if not isinstance(sys.exception(), KeyboardInterrupt):  # after which Orbax's threads have yet to fail
            logger.removeFilter(_is_news)
    # Orbax only looks for this file, but puts the absolute path in it, and bundles get published.
    (folder / "commit_success.txt").write_text("Checkpoint commit was successful.\n")


def _is_news(record: logging.LogRecord) -> bool:
    # Orbax narrates each step, warns that it found no database, and logs each error that it then raises.
    routine = ("Skipping merge of OCDBT", "raised an exception")
    return record.levelno >= logging.WARNING and not any(text in str(record.msg) for text in routine)
