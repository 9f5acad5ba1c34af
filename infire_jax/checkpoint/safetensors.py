"""Reads single and sharded safetensors.

The safetensors package maps whole files, cannot fill a given array, and has no NumPy view of FP8.
"""

import dataclasses
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from infire_jax.checkpoint.files import (
    INDEX_SUFFIX,
    File,
    code_files,
    list_folder,
    parse_json,
    read_index,
    small_files,
    weights_entry,
)
from infire_jax.checkpoint.source import Checkpoint, Shard, TensorInfo, is_sizes
from infire_jax.errors import CheckpointError
from unweight.cgroups import cores

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
METADATA = "__metadata__"
PIECE_BYTES, MOST_READERS = 4 << 20, 4


@dataclasses.dataclass(frozen=True)
class Header:
    metadata: dict[str, str] | None
    infos: dict[str, TensorInfo]  # in the order of their bytes
    offsets: dict[str, int]  # from the start of the file


class Safetensors(Checkpoint):
    """A `Checkpoint` in safetensors files. Every header is checked against its file's size at open."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.infos: dict[str, TensorInfo] = {}
        self.shards: list[Shard] = []
        self._places: dict[str, tuple[File, int]] = {}
        self._files: list[File] = []
        names = list_folder(folder)
        entry = weights_entry(folder, names)
        self.model_files = small_files(names) + code_files(folder, names)
        index = {}
        if entry.endswith(INDEX_SUFFIX):
            index = read_index(folder / entry)
            self.model_files.append(entry)
        try:
            for shard in sorted(set(index.values())) or [entry]:
                self._open(shard, index)
            for name, shard in index.items():
                if name not in self.infos:
                    raise CheckpointError(f"{folder / shard} lacks tensor {name}, which {entry} puts there")
        except BaseException:
            self.close()
            raise

    def _open(self, shard: str, index: dict[str, str]) -> None:
        try:
            file = File(self.folder / shard)
        except CheckpointError as error:
            held = [name for name in index if index[name] == shard]
            raise CheckpointError(
                f"{error}; it should hold tensor {held[0]}" if held else str(error)
            ) from error
        self._files.append(file)
        header = read_header(file)
        names = tuple(name for name in header.infos if index.get(name, shard) == shard)
        for name in names:
            if name in self.infos:
                raise CheckpointError(
                    f"tensor {name} is in both {self._places[name][0].path} and {file.path}"
                )
            self.infos[name], self._places[name] = header.infos[name], (file, header.offsets[name])
        self.shards.append(Shard(shard, header.metadata, names))

    def read_bytes(self, name: str, offset: int, out: np.ndarray) -> None:
        file, start = self._places[name]

        def read_piece(first: int) -> None:
            file.read_into(start + offset + first, out[first : first + PIECE_BYTES], f"tensor {name}")

        if out.size <= PIECE_BYTES:
            return read_piece(0)
        # From the page cache, a read is bound by one core's copying and its faults on the fresh buffer.
        with ThreadPoolExecutor(min(cores(), MOST_READERS), "infire-read") as readers:
            list(readers.map(read_piece, range(0, out.size, PIECE_BYTES)))

    def close(self) -> None:
        for file in self._files:
            file.close()


def read_header(file: File) -> Header:
    file.refuse_lfs_pointer()
    length = int.from_bytes(file.read(0, min(file.size, 8)).tobytes(), "little")
    if length > min(file.size - 8, MAX_HEADER_BYTES):
        raise CheckpointError(f"{file.path} is truncated or not safetensors: it holds no whole header")
    entries = parse_json(file.read(8, length).tobytes(), f"the header of {file.path}")
    metadata = entries.pop(METADATA, None)
    if not is_metadata(metadata):
        raise CheckpointError(f"{file.path} has a damaged header: {METADATA} must map names to strings")
    spans = []
    for name, entry in entries.items():
        try:
            spans.append((*_parse_entry(entry), name))
        except ValueError as error:
            raise CheckpointError(f"{file.path} has a damaged header for tensor {name}: {error}") from error
    infos, offsets, position = {}, {}, 8 + length
    for begin, info, name in sorted(spans, key=lambda span: (span[0], span[1].nbytes)):
        if 8 + length + begin != position:
            raise CheckpointError(
                f"{file.path} has a damaged header: a gap or an overlap before tensor {name}"
            )
        infos[name], offsets[name] = info, position
        position += info.nbytes
        if position > file.size:
            raise CheckpointError(
                f"{file.path} is truncated at {file.size:,} bytes: tensor {name} ends at {position:,}"
            )
    if position != file.size:
        raise CheckpointError(f"{file.path} has {file.size - position:,} bytes that belong to no tensor")
    return Header(metadata, infos, offsets)


def dump_header(shard: Shard, infos: Mapping[str, TensorInfo]) -> bytes:
    """A header as the safetensors package writes it, so that its files come back byte for byte."""
    entries: dict[str, object] = {} if shard.metadata is None else {METADATA: shard.metadata}
    position = 0
    for name in shard.tensors:
        (dtype, shape), end = infos[name].declared, position + infos[name].nbytes
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [position, end]}
        position = end
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode(errors="backslashreplace")
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def is_metadata(value: object) -> bool:
    return value is None or (
        isinstance(value, dict) and all(isinstance(text, str) for text in value.values())
    )


def _parse_entry(entry: object) -> tuple[int, TensorInfo]:
    if not isinstance(entry, dict):
        raise ValueError("its entry is not an object")
    info = TensorInfo.parse(entry.get("dtype"), entry.get("shape"))
    span = entry.get("data_offsets", [])
    if not is_sizes(span) or len(span) != 2:
        raise ValueError("its data_offsets are not two sizes")
    if span[1] - span[0] != info.nbytes:
        raise ValueError(f"its shape and dtype need {info.nbytes:,} bytes, but it has {span[1] - span[0]:,}")
    return span[0], info
