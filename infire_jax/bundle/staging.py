"""Makes a folder appear whole or not at all."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from infire_jax.bundle.extra_files import not_of_a_model
from infire_jax.errors import CheckpointError, ConfigError


class Destination:
    """A folder to write. Making one checks it, so that a mistake is reported before any download."""

    def __init__(self, path: str | Path, overwrite: bool, kind: str, is_kind: Callable[[Path], bool]) -> None:
        if not str(path):
            raise ConfigError("the name of the folder to write is empty")
        self.path = Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111
        self._overwrite, self._kind, self._is_kind = overwrite, kind, is_kind
        with self._explained():
            self._check()

    def _check(self) -> bool:
        """Whether there is a folder to replace."""
        if not self.path.exists():
            return False
        if not self.path.is_dir():
            raise ConfigError(f"{self.path} exists and is not a folder")
        if self.path.is_mount() or Path.cwd().is_relative_to(self.path):
            raise ConfigError(
                f"{self.path} is a mount point or holds the current folder; name a new folder in it"
            )
        if not any(self.path.iterdir()):
            return False
        if not self._is_kind(self.path):
            raise ConfigError(f"{self.path} exists and is not {self._kind}, so it is never overwritten")
        if others := not_of_a_model(self.path):
            raise ConfigError(
                f"{self.path} holds {others[0]} beside {self._kind}, so it is never overwritten;"
                " move that away, or name another folder"
            )
        if not self._overwrite:
            raise ConfigError(f"{self.path} already exists; use --overwrite (overwrite=True) to replace it")
        return True

    @contextlib.contextmanager
    def staged(self, source: Path) -> Iterator[Path]:
        """An empty folder beside the destination, which becomes it if the block ends without an error."""
        if source.resolve().is_relative_to(self.path):
            raise ConfigError(f"{self.path} holds the model that is being read; choose another folder")
        with self._explained(), _claimed(self.path.with_name(f".{self.path.name}.partial")) as work:
            new, old = work / "new", work / "old"
            new.mkdir()
            yield new
            for path in [*new.rglob("*"), new]:  # else a power cut could leave the name without the data
                _sync(path)
            if self._check():  # again, since hours may have passed
                self.path.rename(old)
            try:
                new.rename(self.path)
            except BaseException:
                if old.exists() and new.exists():
                    old.rename(self.path)
                raise
            _sync(self.path.parent)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"cannot write {self.path}: {error.strerror or error}") from error


@contextlib.contextmanager
def _claimed(work: Path) -> Iterator[Path]:
    """Lock a staging folder. The lock dies with its process, which tells a killed run from a live one."""
    work.mkdir(parents=True, exist_ok=True)
    if work.is_symlink():
        raise ConfigError(f"{work} is a link, but is needed for work in progress; remove it")
    with contextlib.ExitStack() as stack:
        stack.callback(_remove_if_empty, work)
        lock = stack.enter_context((work / "lock").open("a"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = os.path.samestat(os.fstat(lock.fileno()), (work / "lock").stat())
        except (BlockingIOError, FileNotFoundError):
            held = False
        if not held:
            raise ConfigError(f"another process is writing the same folder, by way of {work}")
        stack.callback((work / "lock").unlink)
        stack.callback(_clear, work)
        _clear(work)
        yield work


def _remove_if_empty(work: Path) -> None:
    with contextlib.suppress(OSError):
        work.rmdir()


def _clear(work: Path) -> None:
    for name in ("new", "old"):
        if (work / name).exists():
            shutil.rmtree(work / name)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
