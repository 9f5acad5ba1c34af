"""Measures how far each tensor of a model shrinks, in device memory and in a bundle."""

import concurrent.futures
import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np

import unweight
from infire_jax.bundle.compression import DEFAULT_BLOCK_BYTES
from infire_jax.checkpoint import locate, open_tensors
from infire_jax.checkpoint.bundle import Bundle
from infire_jax.checkpoint.source import Checkpoint, as_bytes
from infire_jax.progress import progress
from unweight import entropy


@dataclasses.dataclass(frozen=True)
class TensorReport:
    """One tensor's sizes. `entropy_bytes` is the floor for coding each byte plane with a table of its own."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    entropy_bytes: float
    resident_bytes: int
    bundle_bytes: int

    def bits(self, nbytes: float) -> float:
        """One of the sizes, in bits an element."""
        return 8 * nbytes / max(math.prod(self.shape), 1)


@dataclasses.dataclass(frozen=True)
class Inspection:
    tensors: tuple[TensorReport, ...]

    @property
    def total(self) -> TensorReport:
        """All the tensors as one flat one."""
        return TensorReport(
            name="total",
            dtype="+".join(sorted({tensor.dtype for tensor in self.tensors})),
            shape=(sum(math.prod(tensor.shape) for tensor in self.tensors),),
            nbytes=sum(tensor.nbytes for tensor in self.tensors),
            entropy_bytes=sum(tensor.entropy_bytes for tensor in self.tensors),
            resident_bytes=sum(tensor.resident_bytes for tensor in self.tensors),
            bundle_bytes=sum(tensor.bundle_bytes for tensor in self.tensors),
        )


def inspect(model: str | Path, *, revision: str | None = None) -> Inspection:
    """Read each tensor once. Nothing is written, and the architecture need not be one that runs."""
    with (
        concurrent.futures.ThreadPoolExecutor(1) as pool,
        contextlib.closing(open_tensors(locate(model, revision=revision))) as source,
        progress("Inspecting", sum(info.nbytes for info in source.infos.values())) as bar,
    ):
        reports = []
        for name in source.infos:
            reports.append(_measure(source, name, pool))
            bar.update(reports[-1].nbytes)
    return Inspection(tuple(reports))


def _measure(source: Checkpoint, name: str, pool: concurrent.futures.Executor) -> TensorReport:
    tensor = source.read(name)
    bits = pool.submit(entropy.plane_entropies, _blocks(tensor), tensor.dtype)  # beside the rest
    if isinstance(source, Bundle):
        bundle_bytes = int(source.manifest.tensors[name].blocks["size"].sum())
    else:
        bundle_bytes = _coded_bytes(tensor)
    resident_bytes = _resident_bytes(tensor)
    dtype, shape = source.infos[name].declared
    entropy_bytes = sum(bits.result()) * tensor.size / 8
    return TensorReport(name, dtype, shape, tensor.nbytes, entropy_bytes, resident_bytes, bundle_bytes)


def _blocks(tensor: np.ndarray) -> Iterator[np.ndarray]:
    data = as_bytes(tensor)
    return (data[start : start + DEFAULT_BLOCK_BYTES] for start in range(0, data.size, DEFAULT_BLOCK_BYTES))


def _coded_bytes(tensor: np.ndarray) -> int:
    encoder = entropy.Encoder()
    return sum(len(encoder.encode(block, tensor.dtype)) for block in _blocks(tensor))


def _resident_bytes(tensor: np.ndarray) -> int:
    """A tensor's bytes on one device. Stacked matrices all take the layout that the worst of them needs."""
    if tensor.dtype != ml_dtypes.bfloat16 or tensor.ndim not in (2, 3) or not tensor.size:
        return tensor.nbytes
    matrices = tensor.reshape(-1, *tensor.shape[-2:])
    return len(matrices) * max(unweight.plan(matrix).nbytes for matrix in matrices)
