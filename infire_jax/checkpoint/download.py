"""The Hub client's `snapshot_download`, with one count of bytes and an end at Ctrl-C."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import huggingface_hub
import psutil
from huggingface_hub.utils import tqdm
from huggingface_hub.utils._xet import abort_xet_session

# The client also has a bar of files, and one of the bytes received, which under Xet are not the files' bytes.
BYTES_WRITTEN = "huggingface_hub.snapshot_download"
POLL_SECONDS = 0.1  # Python sees a signal that another thread took only when the main one wakes
CLEANUP_SECONDS = 1.0


def snapshot_download(
    repo: str,
    revision: str | None,
    patterns: list[str],
    on_bytes: Callable[[int], object] = lambda _: None,
    dry_run: bool = False,
) -> Any:
    """Download a snapshot on a thread, since at Ctrl-C the client waits for every file that it has begun."""
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
    stopped, counting = threading.Event(), threading.Lock()
    downloaders: set[int] = set()

    class ProgressHook(tqdm):
        monitor_interval = 0  # tqdm would start a thread for each such class
        _instances: ClassVar[set[tqdm]] = set()  # apart from the bars that show, which have another lock

        def __init__(self, *args: Any, name: str | None = None, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})
            self._counts = name == BYTES_WRITTEN

        def refresh(self, *_: Any, **__: Any) -> None:
            # Called as a file begins, on the thread that downloads it.
            downloaders.add(threading.get_ident())
            self.update(0)

        def update(self, n: float | None = 1) -> None:
            if stopped.is_set():
                # Only this ends a download over HTTP. Xet reports from another thread, and would print it.
                if threading.get_ident() in downloaders:
                    raise concurrent.futures.CancelledError
            elif self._counts:
                with counting:
                    on_bytes(int(n or 0))

    def run() -> None:
        options: dict[str, Any] = {"allow_patterns": patterns, "tqdm_class": ProgressHook, "dry_run": dry_run}
        try:
            outcome.set_result(huggingface_hub.snapshot_download(repo, revision=revision, **options))
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, name="hub-download", daemon=True).start()
        while not outcome.done():
            concurrent.futures.wait([outcome], POLL_SECONDS)
    except BaseException:
        stopped.set()
        abort_xet_session()
        concurrent.futures.wait([outcome], CLEANUP_SECONDS)
        _remove_partial_files(repo)
        raise
    return outcome.result()


def _remove_partial_files(repo: str) -> None:
    """Remove the files of this process's stalled downloads, which the client never resumes or removes."""
    for file in psutil.Process().open_files():
        path = Path(file.path)
        if path.suffix == ".incomplete" and f"models--{repo.replace('/', '--')}" in path.parts:
            with contextlib.suppress(OSError):
                path.unlink()
