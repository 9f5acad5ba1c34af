"""The matmuls that an engine will run, which the start-up check checks and the tuner tunes."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Literal, TypeAlias

import jax
import numpy as np

from unweight import Packed, Stack
from unweight.backend import Backend
from unweight.formats import WeightFormat
from unweight.packed import Layout, Shape

OpName: TypeAlias = Literal["matmul", "lookup", "grouped matmul", "rounded matmul", "add and norm"]


@dataclasses.dataclass(frozen=True)
class MatmulShape:
    """An op on one device's shard of a matrix or stack, and the batch sizes at which it runs."""

    op: OpName
    format: WeightFormat
    shape: Shape
    dtype: np.dtype
    layout: Layout
    batches: tuple[int, ...] = ()  # in a stack, a batch is the rows of all members together
    count: int = 1  # the members of a stack

    @classmethod
    def of(cls, shard: Packed | Stack, format: WeightFormat, batches: Iterable[int] = ()) -> "MatmulShape":
        """The matmul of a matrix, or the grouped matmul of a stack."""
        matmul = cls("matmul", format, shard.shape, shard.dtype, shard.layout, tuple(batches))
        if isinstance(shard, Packed):
            return matmul
        return dataclasses.replace(matmul, op="grouped matmul", count=shard.count)

    def __str__(self) -> str:
        sizes = (self.count, *self.shape) if self.op == "grouped matmul" else self.shape
        return "x".join(map(str, sizes)) + (f" {self.format.name}" if self.layout.quantized else "")


@dataclasses.dataclass(frozen=True)
class KernelWorkload:
    """The tunable matmuls of one mesh, the untuned back end that is to run them and one of its devices."""

    backend: Backend
    device: jax.Device
    matmuls: list[MatmulShape]


_recorded: contextvars.ContextVar[list[KernelWorkload]] = contextvars.ContextVar("workloads")


@contextlib.contextmanager
def recording() -> Iterator[list[KernelWorkload]]:
    """Collect the workloads of the engines that start in this block. Only a start knows its shards."""
    workloads: list[KernelWorkload] = []
    token = _recorded.set(workloads)
    try:
        yield workloads
    finally:
        _recorded.reset(token)


def record(workload: KernelWorkload) -> None:
    _recorded.get([]).append(workload)
