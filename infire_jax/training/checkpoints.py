"""A run's Orbax checkpoints, in the folder `checkpoints` of its output. Only the latest is kept."""

import contextlib
import dataclasses
import fcntl
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp  # type: ignore[import-untyped]

from infire_jax.errors import CheckpointError, ConfigError
from infire_jax.lora import peft

FOLDER = "checkpoints"
VERSION = 1
AFRESH = "--overwrite (overwrite=True) starts anew"


@dataclasses.dataclass(frozen=True)
class State:
    """A run's state after `len(losses)` steps. The vectors are laid out as `Objective` says."""

    factors: np.ndarray
    first_moment: np.ndarray
    second_moment: np.ndarray
    losses: tuple[float, ...] = ()
    held_out_losses: tuple[tuple[int, float], ...] = ()  # with the steps before each

    @property
    def step(self) -> int:
        return len(self.losses)


VECTORS = ("factors", "first_moment", "second_moment")


class Checkpoints:
    def __init__(self, output: Path, manager: ocp.CheckpointManager, overwrite: bool) -> None:
        self._output, self._manager, self._overwrite = output, manager, overwrite
        self._saved = None if overwrite else manager.latest_step()

    def restore(self, run: dict[str, Any]) -> State | None:
        """Restore the latest state.

        `run` is all that decides the result; another run's checkpoint is refused.
        """
        if self._saved is None:
            return None
        record = self._read("run", ocp.args.JsonRestore())
        if record.get("version") != VERSION:
            raise CheckpointError(f"the checkpoint in {self._output} is of a newer release; {AFRESH}")
        for name, value in run.items():
            if (before := record["run"].get(name)) != value:
                raise ConfigError(
                    f"{self._output} holds a run in which {name} was {before}, not {value};"
                    f" repeat its options to resume it, or choose another output, or else {AFRESH}"
                )
        vectors = self._read("vectors", ocp.args.StandardRestore())
        held_out = tuple((step, loss) for step, loss in record["held_out_losses"])
        factors, first, second = (np.asarray(vectors[name]) for name in VECTORS)
        return State(factors, first, second, tuple(record["losses"]), held_out)

    def save(self, run: dict[str, Any], state: State) -> None:
        if state.step == 0 or (not self._overwrite and state.step == self._manager.latest_step()):
            return
        record = {
            "version": VERSION,
            "run": run,
            "losses": state.losses,
            "held_out_losses": state.held_out_losses,
        }
        vectors = ocp.args.StandardSave({name: getattr(state, name) for name in VECTORS})
        try:
            if self._overwrite:  # only now, so that a mistake in the command costs nothing
                for step in list(self._manager.all_steps()):
                    self._manager.delete(step)
                self._overwrite = False
            self._manager.save(
                state.step, args=ocp.args.Composite(run=ocp.args.JsonSave(record), vectors=vectors)
            )
        except (OSError, ValueError) as error:  # the second is TensorStore's type for every failure
            raise CheckpointError(f"cannot write a checkpoint into {self._output}: {error!s:.200}") from error

    def _read(self, item: str, how: Any) -> Any:
        try:
            return self._manager.restore(self._saved, args=ocp.args.Composite(**{item: how}))[item]
        except Exception as error:  # Orbax has no narrower type
            raise CheckpointError(
                f"{self._output / FOLDER / str(self._saved)} is damaged ({error!s:.200}); {AFRESH}"
            ) from error


@contextlib.contextmanager
def checkpoints_in(folder: Path, overwrite: bool) -> Iterator[Checkpoints]:
    """Open the output's checkpoints, and lock it. Orbax starts JAX, so the devices must have been set up."""
    with contextlib.ExitStack() as stack:
        try:
            for path in (folder, folder / FOLDER):
                if not path.exists():
                    path.mkdir(parents=True)
                    stack.callback(_remove_if_empty, path)
            lock = os.open(folder / FOLDER, os.O_RDONLY)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"another process is training into {folder}") from None
        except OSError as error:
            raise CheckpointError(f"cannot write into {folder}: {error.strerror}") from None
        logging.getLogger("absl").addFilter(_drop)
        stack.callback(logging.getLogger("absl").removeFilter, _drop)
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        manager = stack.enter_context(ocp.CheckpointManager((folder / FOLDER).resolve(), options=options))
        yield Checkpoints(folder, manager, overwrite)


def output_folder(output: str | os.PathLike[str], overwrite: bool) -> Path:
    """The output's folder, unless a run would harm something in it."""
    if not os.fspath(output):
        raise ConfigError("the name of the output folder is empty")
    try:
        _check(folder := Path(os.path.expanduser(output)), overwrite)  # noqa: PTH111
    except OSError as error:
        raise CheckpointError(f"cannot write into {output}: {error.strerror}") from None
    return folder


def _check(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{folder} exists and is not a folder")
    if (folder / "config.json").exists():
        raise ConfigError(f"{folder} holds a model; give the adapter a folder of its own")
    steps = [path for path in folder.glob(f"{FOLDER}/*") if path.name.isdigit()]  # Orbax deletes old ones
    if foreign := [path for path in steps if not {"run", "vectors"} & {each.name for each in path.glob("*")}]:
        raise ConfigError(f"{foreign[0]} is not a checkpoint of `infire finetune`; choose another output")
    if (folder / peft.CONFIG).exists() and not steps and not overwrite:
        raise ConfigError(f"{folder} holds an adapter already, and no checkpoint to resume; {AFRESH}")


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _drop(record: logging.LogRecord) -> bool:
    # Orbax narrates each step, and logs each error that it then raises.
    return False
