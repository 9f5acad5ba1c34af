"""Checks every byte of a bundle, alone or against a model."""

import contextlib
import filecmp
from pathlib import Path

import numpy as np

from infire_jax.bundle.extra_files import warn_of_extra_files
from infire_jax.bundle.summary import BundleSummary, summarize
from infire_jax.checkpoint import is_folder, locate, open_tensors, resolve
from infire_jax.checkpoint.bundle import Bundle
from infire_jax.checkpoint.files import INDEX_SUFFIX
from infire_jax.checkpoint.manifest import MANIFEST, holds_bundle
from infire_jax.checkpoint.source import Checkpoint
from infire_jax.errors import CheckpointError, ConfigError
from infire_jax.progress import progress


def open_bundle(bundle: str | Path, revision: str | None, threads: int | None) -> Bundle:
    revision = resolve(bundle, revision)
    # A model that is no bundle is not worth its download.
    folder = locate(bundle, weights=False, revision=revision)
    if not holds_bundle(folder):
        raise CheckpointError(f"{bundle} is not a bundle: it has no {MANIFEST}")
    return Bundle(locate(bundle, revision=revision), threads)


def verify(
    bundle: str | Path,
    against: str | Path | None = None,
    *,
    revision: str | None = None,
    against_revision: str | None = None,
    threads: int | None = None,
) -> BundleSummary:
    """Decode every tensor and check all checksums. Raises `CheckpointError` at the first fault.

    With `against`, the tensors, config and tokenizer must also equal that model's, however it is sharded.
    `revision` is the bundle's, or that of `against` where the bundle is a folder.
    """
    if against is None and against_revision is not None:
        raise ConfigError("against_revision has no effect without against")
    if against is not None and against_revision is None and is_folder(bundle):
        revision, against_revision = None, revision
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(contextlib.closing(open_bundle(bundle, revision, threads)))
        other = None
        if against is not None:
            folder = locate(against, code=True, revision=against_revision)
            other = stack.enter_context(contextlib.closing(open_tensors(folder)))
            _compare_infos(source, other)
        bar = stack.enter_context(progress("Verifying", sum(info.nbytes for info in source.infos.values())))
        for name in source.infos:
            offset = 0
            for chunk in source.stream(name):
                if other is not None:
                    _compare_bytes(name, offset, chunk, other)
                offset += chunk.size
                bar.update(chunk.size)
        if other is not None:
            _compare_files(source, other)
        warn_of_extra_files(source, "not checked")
        return summarize(source.folder, source.manifest)


def _compare_infos(source: Bundle, other: Checkpoint) -> None:
    for name in sorted({*source.infos, *other.infos}):
        if source.infos.get(name) != other.infos.get(name):
            ours, theirs = (
                "{} {}".format(*side.infos[name].declared) if name in side.infos else "absent"
                for side in (source, other)
            )
            raise CheckpointError(
                f"tensor {name} is {ours} in {source.folder}, but {theirs} in {other.folder}"
            )


def _compare_bytes(name: str, offset: int, chunk: np.ndarray, other: Checkpoint) -> None:
    expected = np.empty_like(chunk)
    other.read_bytes(name, offset, expected)
    if (differs := chunk != expected).any():
        position = offset + int(differs.argmax())
        raise CheckpointError(
            f"tensor {name} differs from that in {other.folder}, first at byte {position:,}"
        )


def _compare_files(source: Bundle, other: Checkpoint) -> None:
    for name in sorted({*source.model_files, *other.model_files}):
        if name.endswith(INDEX_SUFFIX):
            continue
        for side in (source, other):
            if name not in side.model_files:
                raise CheckpointError(f"the tensors are identical, but {side.folder} has no {name}")
        try:
            same = filecmp.cmp(source.folder / name, other.folder / name, shallow=False)
        except OSError as error:
            raise CheckpointError(f"cannot read {error.filename}: {error.strerror}") from error
        if not same:
            raise CheckpointError(
                f"the tensors are identical, but {name} differs from that in {other.folder}"
            )
