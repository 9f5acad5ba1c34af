"""Turns a model's name into a local folder, downloading only the files that are needed."""

import concurrent.futures
import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from infire_jax.checkpoint.files import (
    INDEX_SUFFIX,
    SMALL_FILES,
    code_files,
    read_index,
    small_files,
    weights_entry,
)
from infire_jax.checkpoint.manifest import check_file, holds_bundle, is_bundle, read_manifest
from infire_jax.errors import CheckpointError
from infire_jax.progress import progress

DOWNLOAD_THREADS = 8


def locate(model: str | Path, weights: bool = True, code: bool = False) -> Path:
    """The folder of a local model, or of a Hugging Face id in the cache.

    `weights=False` skips the tensors. `code=True` adds the model's own code, for a faithful copy.
    """
    if not str(model):
        raise CheckpointError("the model's name is empty; give a folder or a Hugging Face id")
    # Unlike pathlib's, these functions do not raise for an unknown user or a name that is too long.
    folder = Path(os.path.expanduser(model))  # noqa: PTH111
    if os.path.isfile(folder):  # noqa: PTH113
        raise CheckpointError(f"{model} is a file; give the folder that holds the model")
    if not os.path.isdir(folder):  # noqa: PTH112
        with _explained(str(model)):
            folder = _fetch(str(model), weights, code)
    if holds_bundle(folder):  # callers read the config and the tokenizer before they open the tensors
        manifest = read_manifest(folder)
        for name in manifest.model_files:
            check_file(folder / name, manifest.files[name])
    return folder


def _fetch(repo: str, weights: bool, code: bool) -> Path:
    folder = _download_small_files(repo)
    sizes = _list_files(repo, folder)
    if is_bundle(sizes):
        manifest = read_manifest(folder)
        needed = list(manifest.sizes) if weights else manifest.model_files
    else:
        needed = small_files(sizes) + (code_files(folder, sizes) if code else [])
        if weights:
            entry = weights_entry(repo, sizes)
            sharded = entry.endswith(INDEX_SUFFIX)
            needed += sorted(set(read_index(folder / entry).values())) if sharded else [entry]
    _download(repo, folder, {name: sizes.get(name, 0) for name in needed})
    return folder


def _download_small_files(repo: str) -> Path:
    import huggingface_hub  # a local model should not pay for this import

    folder = huggingface_hub.snapshot_download(
        repo, allow_patterns=list(SMALL_FILES), ignore_patterns="*/*", tqdm_class=_Hidden
    )
    return Path(folder)


def _list_files(repo: str, folder: Path) -> dict[str, int]:
    """Each file's size at the commit that `folder` is named for, with no request."""
    import huggingface_hub

    try:
        return {
            file.path: file.size for file in huggingface_hub.get_cached_repo_tree(repo, revision=folder.name)
        }
    except (
        huggingface_hub.errors.CachedRepoTreeNotFoundError
    ):  # offline, in a cache that another client filled
        return {
            str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()
        }


def _download(repo: str, folder: Path, sizes: dict[str, int]) -> None:
    import huggingface_hub

    missing = [name for name in sizes if not (folder / name).exists()]
    if not missing:
        return
    stop = threading.Event()
    with (
        progress(f"Downloading {repo}", sum(sizes[name] for name in missing)) as bar,
        concurrent.futures.ThreadPoolExecutor(DOWNLOAD_THREADS) as pool,
    ):
        feeder: Any = functools.partial(_Feeder, bar, stop)
        fetch = functools.partial(
            huggingface_hub.hf_hub_download, repo, revision=folder.name, tqdm_class=feeder
        )
        try:
            for future in concurrent.futures.as_completed([pool.submit(fetch, name) for name in missing]):
                future.result()
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)


class _Hidden(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)


class _Feeder(_Hidden):
    """Adds one file's progress to the bar of all, and ends its download after a failure or Ctrl-C."""

    def __init__(self, bar: Any, stop: threading.Event, **options: Any) -> None:
        super().__init__()
        self._bar, self._stop = bar, stop
        self.update(options.get("initial", 0))

    def update(self, n: float | None = 1) -> None:
        if self._stop.is_set():
            raise concurrent.futures.CancelledError
        with self._bar.get_lock():
            self._bar.update(n)


@contextlib.contextmanager
def _explained(repo: str) -> Iterator[None]:
    """The Hub client's many errors, as one message each."""
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError as error:
        raise CheckpointError(
            f"{repo} is not a folder, and not a Hugging Face id such as owner/name"
        ) from error
    except (OSError, errors.HTTPError, errors.XetDownloadError) as error:
        # When the cache cannot stand in for the Hub, the client wraps the reason.
        wrapped = isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__
        cause = wrapped or error
        status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
        if isinstance(cause, errors.GatedRepoError):
            reason = f"is gated: ask for access at https://huggingface.co/{repo}, then run `hf auth login`"
        elif isinstance(cause, errors.RemoteEntryNotFoundError):
            reason = f"lacks a file that it needs: {cause.response.url} was not found"
        elif status in (401, 403, 404):
            reason = (
                f"is not a folder, and Hugging Face has no such model or denies access to it (HTTP {status});"
                " check the name, and for a private model run `hf auth login`"
            )
        elif isinstance(error, errors.IncompleteSnapshotError):
            reason = f"cannot be loaded: {error}"
        elif isinstance(cause, errors.OfflineModeIsEnabled):
            reason = "is not a folder and not wholly in the Hugging Face cache, and HF_HUB_OFFLINE is set"
        elif wrapped:
            reason = (
                f"is not a folder and not wholly in the cache, and Hugging Face cannot be reached: {cause}"
            )
        else:
            reason = f"could not be downloaded: {cause}"
        raise CheckpointError(f"{repo} {reason}") from error
