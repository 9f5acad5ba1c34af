"""Writes a bundle, in memory that does not grow with the model."""

import collections
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from infire_jax.bundle.extra_files import warn_of_extra_files
from infire_jax.bundle.staging import Destination
from infire_jax.bundle.summary import BundleSummary, summarize
from infire_jax.checkpoint import locate, open_tensors
from infire_jax.checkpoint.bundle import Bundle, thread_count
from infire_jax.checkpoint.files import copy_files
from infire_jax.checkpoint.manifest import (
    BLOCK,
    BLOCK_BYTES,
    MANIFEST,
    WEIGHTS,
    Manifest,
    TensorRecord,
    describe_file,
    dump_manifest,
    holds_bundle,
    part_path,
)
from infire_jax.checkpoint.source import Checkpoint
from infire_jax.errors import CheckpointError, ConfigError
from infire_jax.progress import progress
from unweight import entropy

# Each block costs a reader 25 microseconds in Python, a quarter of zstd's time on 256 KiB. Larger blocks
# would leave threads idle on small tensors, and make a shard decode more rows than it holds.
DEFAULT_BLOCK_BYTES = 1 << 20
BLOCKS_A_RUN = 2
RUNS_A_PART = 32
MAX_PARTS = 8192  # about; the Hugging Face Hub allows 10,000 entries in a folder


class _Run(NamedTuple):
    """Consecutive blocks of a tensor: one task for a thread."""

    name: str
    offset: int
    size: int


def compress(
    model: str | Path,
    bundle: str | Path,
    *,
    revision: str | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    block_bytes: int = DEFAULT_BLOCK_BYTES,
) -> BundleSummary:
    """Write any safetensors model as a bundle. The folder appears only when it is complete."""
    if type(block_bytes) is not int or block_bytes not in BLOCK_BYTES:
        raise ConfigError(f"block_bytes must be a multiple of 64 up to 4 MiB, not {block_bytes}")
    threads = thread_count(threads)
    destination = Destination(bundle, overwrite, "a bundle", holds_bundle)
    with (
        contextlib.closing(open_tensors(locate(model, code=True, revision=revision))) as source,
        destination.staged(source.folder) as folder,
    ):
        writer = _Writer(source, block_bytes, threads)
        writer.save(folder / WEIGHTS)
        # Last, so that what a killed run leaves behind does not look like a model.
        copy_files(source.model_files, source.folder, folder)
        manifest = writer.manifest(folder)
        (folder / MANIFEST).write_bytes(dump_manifest(manifest))
        Bundle(folder).close()  # fails if Orbax ever lays its files out differently
    warn_of_extra_files(source, "not copied")
    return summarize(destination.path, manifest)


class _Encoders(threading.local):
    def __init__(self) -> None:
        self.encoder = entropy.Encoder()


class _Writer:
    def __init__(self, source: Checkpoint, block_bytes: int, threads: int) -> None:
        self._source, self._block_bytes, self._threads = source, block_bytes, threads
        self._digests = {name: xxhash.xxh3_64() for name in source.infos}
        self._tables = {name: bytearray() for name in source.infos}
        self._part_sizes: list[int] = []
        self._local = _Encoders()

    def save(self, folder: Path) -> None:
        total = sum(info.nbytes for info in self._source.infos.values())
        if not total:
            raise CheckpointError(f"{self._source.folder} has no weights to compress")
        from infire_jax.bundle.parts import save_parts  # Orbax takes over a second to import

        plan = self._plan(max(self._block_bytes * BLOCKS_A_RUN * RUNS_A_PART, total // MAX_PARTS))
        with (
            progress("Compressing", total) as bar,
            concurrent.futures.ThreadPoolExecutor(self._threads) as pool,
        ):
            save_parts(folder, (self._part(runs, pool, bar.update) for runs in plan), len(plan))

    def manifest(self, folder: Path) -> Manifest:
        parts = {part_path(index) for index in range(len(self._part_sizes))}
        paths = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        files = {path: describe_file(folder / path) for path in paths if path not in parts}
        tensors = {
            name: TensorRecord(
                info, self._digests[name].hexdigest(), np.frombuffer(self._tables[name], BLOCK)
            )
            for name, info in self._source.infos.items()
        }
        return Manifest(self._block_bytes, files, self._part_sizes, self._source.shards, tensors)

    def _plan(self, part_bytes: int) -> list[list[_Run]]:
        """The runs of each part. Orbax must know the number of parts before the first is coded."""
        plan: list[list[_Run]] = []
        filled, step = part_bytes, self._block_bytes * BLOCKS_A_RUN
        for name in (name for shard in self._source.shards for name in shard.tensors):
            nbytes = self._source.infos[name].nbytes
            for offset in range(0, nbytes, step):
                if filled >= part_bytes:
                    plan.append([])
                    filled = 0
                plan[-1].append(_Run(name, offset, min(step, nbytes - offset)))
                filled += plan[-1][-1].size
        return plan

    def _part(
        self, runs: list[_Run], pool: concurrent.futures.Executor, advance: Callable[[int], object]
    ) -> np.ndarray:
        part = np.empty(sum(run.size + BLOCKS_A_RUN * entropy.MAX_OVERHEAD for run in runs), np.uint8)
        size = 0
        for run, blocks in zip(runs, self._coded(runs, pool), strict=True):
            for block, checksum in blocks:
                part[size : size + len(block)] = np.frombuffer(block, np.uint8)
                size += len(block)
                self._tables[run.name] += np.array((len(block), checksum), BLOCK).tobytes()
            advance(run.size)
        self._part_sizes.append(size)
        return part[:size]

    def _coded(
        self, runs: list[_Run], pool: concurrent.futures.Executor
    ) -> Iterator[list[tuple[bytes, int]]]:
        """Code the runs in a pool. This thread reads ahead, since a checksum takes its bytes in order."""
        pending: collections.deque[concurrent.futures.Future] = collections.deque()
        for run in runs:
            data = np.empty(run.size, np.uint8)
            self._source.read_bytes(run.name, run.offset, data)
            self._digests[run.name].update(data.data)
            pending.append(pool.submit(self._encode, data, self._source.infos[run.name].dtype))
            if len(pending) > 2 * self._threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def _encode(self, data: np.ndarray, dtype: np.dtype) -> list[tuple[bytes, int]]:
        starts = range(0, data.size, self._block_bytes)
        blocks = [
            self._local.encoder.encode(data[start : start + self._block_bytes], dtype) for start in starts
        ]
        return [(block, xxhash.xxh3_64_intdigest(block)) for block in blocks]
