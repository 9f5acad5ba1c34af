"""Reads single and sharded safetensors.

The safetensors package maps whole files, cannot fill a given array, and has no NumPy view of FP8.
"""

import dataclasses
from pathlib import Path

import numpy as np

from infire_jax.checkpoint.files import INDEX_SUFFIX, File, list_folder, parse_json, read_index, weights_entry
from infire_jax.checkpoint.source import TensorInfo, as_bytes, is_sizes, prepare_read
from infire_jax.errors import CheckpointError

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
METADATA = "__metadata__"


@dataclasses.dataclass(frozen=True)
class Header:
    metadata: dict[str, str] | None
    infos: dict[str, TensorInfo]  # in the order of their bytes
    offsets: dict[str, int]  # from the start of the file


class Safetensors:
    """A `TensorSource`. Every header is checked against its file's size at open."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.infos: dict[str, TensorInfo] = {}
        self.headers: dict[str, Header] = {}
        self.shard_of: dict[str, str] = {}
        self._files: dict[str, File] = {}
        self.entry = weights_entry(folder, list_folder(folder))
        index = read_index(folder / self.entry) if self.entry.endswith(INDEX_SUFFIX) else {}
        try:
            for shard in sorted(set(index.values())) or [self.entry]:
                self._open(shard, index)
            for name, shard in index.items():
                if name not in self.headers[shard].infos:
                    raise CheckpointError(
                        f"{folder / shard} lacks tensor {name}, which {self.entry} puts there"
                    )
        except BaseException:
            self.close()
            raise

    def _open(self, shard: str, index: dict[str, str]) -> None:
        path = self.folder / shard
        if index and not path.exists():
            first = next(name for name in index if index[name] == shard)
            raise CheckpointError(f"{path} is missing; {self.entry} puts tensor {first} there")
        self._files[shard] = File(path)
        self.headers[shard] = read_header(self._files[shard])
        for name, info in self.headers[shard].infos.items():
            if index.get(name, shard) != shard:
                continue
            if name in self.infos:
                raise CheckpointError(f"tensor {name} is in both {self.shard_of[name]} and {path}")
            self.infos[name], self.shard_of[name] = info, shard

    def read(self, name: str, rows: slice = slice(None), out: np.ndarray | None = None) -> np.ndarray:
        if name not in self.infos:
            raise CheckpointError(f"{self.folder} has no tensor {name}")
        offset, out = prepare_read(self.infos[name], rows, out)
        self.read_bytes(name, offset, as_bytes(out))
        return out

    def read_bytes(self, name: str, offset: int, out: np.ndarray) -> None:
        """Fill the flat bytes `out` from the tensor's byte `offset` on."""
        shard = self.shard_of[name]
        self._files[shard].read_into(self.headers[shard].offsets[name] + offset, out, f"tensor {name}")

    def close(self) -> None:
        for file in self._files.values():
            file.close()


def read_header(file: File) -> Header:
    start = file.read(0, min(file.size, 64)).tobytes()
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{file.path} is a Git LFS pointer, not the weights; run `git lfs pull`")
    length = int.from_bytes(start[:8], "little")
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
