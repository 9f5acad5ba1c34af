"""Reads tensors from a bundle: only the blocks asked for, in parallel, each checked before it is decoded."""

import collections
import concurrent.futures
import contextlib
import itertools
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from infire_jax.checkpoint.files import File
from infire_jax.checkpoint.manifest import check_file, part_path, read_manifest
from infire_jax.checkpoint.source import Checkpoint
from infire_jax.errors import CheckpointError, ConfigError
from unweight import entropy
from unweight.cgroups import cores

MAX_THREADS = 8  # each block takes the interpreter's lock several times, so more would queue for it
STREAM_BYTES = 1 << 24


def thread_count(threads: int | None) -> int:
    if threads is None:
        return min(cores(), MAX_THREADS)
    if threads < 1:
        raise ConfigError(f"threads must be at least 1, not {threads}")
    return threads


class _Place(NamedTuple):
    block: int
    part: int
    offset: int
    size: int
    checksum: int


def _taken(places: collections.deque[_Place]) -> Iterator[_Place]:
    """The items that this thread gets to before another does."""
    with contextlib.suppress(IndexError):
        while True:
            yield places.popleft()


class _Workspace(threading.local):
    def __init__(self, block_bytes: int) -> None:
        self.decoder = entropy.Decoder()
        self.stored = np.empty(block_bytes + entropy.MAX_OVERHEAD, np.uint8)


class Bundle(Checkpoint):
    """A `Checkpoint` in a bundle. Opening checks the manifest, every small file and the size of every part.

    The parts are read as plain files. Orbax would add over a second of imports and restore them whole.
    """

    def __init__(self, folder: Path, threads: int | None = None) -> None:
        self.folder = folder
        self.manifest = manifest = read_manifest(folder)
        self.infos = {name: record.info for name, record in manifest.tensors.items()}
        self.shards = manifest.shards
        self.model_files = manifest.model_files
        for path, record in manifest.files.items():
            check_file(folder / path, record)
        for index, size in enumerate(manifest.parts):
            with File(folder / part_path(index)) as file:
                if file.size != size:
                    file.refuse_lfs_pointer()
                    how = "truncated" if file.size < size else "damaged"
                    raise CheckpointError(f"{file.path} is {how}: it has {file.size:,} bytes, not {size:,}")
        self._part_starts = np.cumsum([0, *manifest.parts])
        self._block_starts, position = {}, 0
        for name, tensor in manifest.tensors.items():
            self._block_starts[name] = np.cumsum(np.append(position, tensor.blocks["size"]), dtype=np.int64)
            position = self._block_starts[name][-1]
        self._threads = thread_count(threads)
        self._pool = concurrent.futures.ThreadPoolExecutor(self._threads, "bundle")
        self._workspace = _Workspace(manifest.block_bytes)

    def read_bytes(self, name: str, offset: int, out: np.ndarray) -> None:
        if not out.size:
            return
        step = self.manifest.block_bytes
        places = self._places(name, range(offset // step, -(-(offset + out.size) // step)))
        # Threads take blocks as they go, since a loader's other work may hold any of them off its core.
        helpers = min(self._threads, len(places)) - 1
        futures = [self._pool.submit(self._decode, name, places, offset, out) for _ in range(helpers)]
        try:
            self._decode(name, places, offset, out)
        finally:
            places.clear()
            started = [future for future in futures if not future.cancel()]
            concurrent.futures.wait(started)  # nothing may write to `out` once the caller has it back
        for future in started:
            future.result()

    def stream(self, name: str) -> Iterator[np.ndarray]:
        """A tensor's bytes, in chunks that share one buffer. The end checks them against the original's."""
        record, digest = self.manifest.tensors[name], xxhash.xxh3_64()
        buffer = np.empty(min(STREAM_BYTES, record.info.nbytes), np.uint8)
        for offset in range(0, record.info.nbytes, STREAM_BYTES):
            chunk = buffer[: record.info.nbytes - offset]
            self.read_bytes(name, offset, chunk)
            digest.update(chunk.data)
            yield chunk
        if digest.hexdigest() != record.checksum:
            raise CheckpointError(f"{self.folder} is damaged: tensor {name} fails its checksum")

    def _decode(self, name: str, places: collections.deque[_Place], offset: int, out: np.ndarray) -> None:
        record, step, decoder = (
            self.manifest.tensors[name],
            self.manifest.block_bytes,
            self._workspace.decoder,
        )
        nbytes = record.info.nbytes
        for index, stored, path in self._fetch(name, places):
            start, stop = index * step - offset, min((index + 1) * step, nbytes) - offset
            inside = start >= 0 and stop <= out.size
            target = out[start:stop] if inside else np.empty(stop - start, np.uint8)
            try:
                decoder.decode(stored, target)
            except ValueError as error:
                raise CheckpointError(
                    f"{path} is damaged in block {index} of tensor {name}: {error}"
                ) from error
            if not inside:
                out[max(start, 0) : stop] = target[max(-start, 0) : out.size - start]

    def _places(self, name: str, blocks: range) -> collections.deque[_Place]:
        run = slice(blocks.start, blocks.stop)
        starts = self._block_starts[name][run]
        parts = np.searchsorted(self._part_starts, starts, side="right") - 1
        offsets = starts - self._part_starts[parts]
        records = self.manifest.tensors[name].blocks[run]
        columns = (parts, offsets, records["size"], records["checksum"])
        return collections.deque(map(_Place, blocks, *(column.tolist() for column in columns)))

    def _fetch(self, name: str, places: collections.deque[_Place]) -> Iterator[tuple[int, np.ndarray, Path]]:
        """Each block's stored bytes. Parts are opened as needed: a large model has more than may be open."""
        buffer, what = self._workspace.stored, f"tensor {name}"
        for part, group in itertools.groupby(_taken(places), key=lambda place: place.part):
            with File(self.folder / part_path(part)) as file:
                for place in group:
                    stored = buffer[: place.size]
                    file.read_into(place.offset, stored, what)
                    if xxhash.xxh3_64_intdigest(stored.data) != place.checksum:
                        raise CheckpointError(
                            f"{file.path} is damaged: block {place.block} of {what} fails its checksum"
                        )
                    yield place.block, stored, file.path

    def close(self) -> None:
        self._pool.shutdown()
