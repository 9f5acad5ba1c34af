"""Gives each declared matrix the format in which the checkpoint stores it, so that no family need know."""

import dataclasses
import functools
import re
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from infire_jax.layers.linear import Linear, Stacked, Vocabulary
from infire_jax.layers.stored import Stored, StoredStack, Together
from infire_sharding import Axis, Joined, Partition
from unweight.formats import DENSE, Fp8, WeightFormat
from unweight.packed import Shape

ROUTER = re.compile(r"\.(gate|router)(\.\w+)?\.weight$")
WRAPPERS = ("model.", "model.language_model.", "language_model.model.")


@dataclasses.dataclass(frozen=True)
class Storage:
    """How a checkpoint stores its matrices.

    config.json seldom lists all that a quantiser left alone. So it serves only to plan, and once the
    checkpoint is open, a matrix is quantised if its scales are there.
    """

    format: WeightFormat = DENSE  # of the matrices that are quantised
    skipped: tuple[str, ...] = ()  # patterns of the modules that are not, as transformers matches them
    experts_only: bool = False
    tensors: frozenset[str] | None = dataclasses.field(default=None, repr=False)  # an open checkpoint's

    def aligned(self, partition: Partition) -> Partition:
        """The partition that cuts feed-forward layers where this format's kernels want it."""
        return dataclasses.replace(partition, unit=self.format.group)

    def assign(self, model: Any) -> None:
        """Settle the formats of a declared model's matrices, in place."""
        for layer in jax.tree.leaves(model, lambda node: isinstance(node, Linear | Stacked | Vocabulary)):
            if isinstance(layer, Stacked):
                layer.weight.set_value(self._stack(layer.weight.get_value()))
            elif isinstance(layer, Linear) and self.format != DENSE:
                layer.hold(self._runs(layer.weight.get_value()))
            elif isinstance(layer, Vocabulary) and self.tensors is not None:
                layer.weight.set_value(*self._runs(layer.weight.get_value()))

    def _runs(self, stored: Stored) -> list[Stored]:
        """Joined matrices, parted wherever the format changes."""
        runs: list[Stored] = []
        for name, axis in zip(stored.names, stored.rows, strict=True):
            format = self.format if not self.experts_only and self._is_quantised(name, axis.size) else DENSE
            before = runs.pop() if runs and runs[-1].format == format else Stored((), ())
            runs.append(Stored((*before.names, name), (*before.rows, axis), stored.columns, format))
        return [dataclasses.replace(run, format=tiled(run)) for run in runs]

    def _stack(self, stack: StoredStack) -> StoredStack:
        source = stack.source
        if isinstance(source, Together) and source.otherwise and self._lacks(source.name):
            stack = dataclasses.replace(stack, source=(source := source.otherwise))
        name = stack.first_name
        wanted = ".experts." in name or not self.experts_only
        if source.format != DENSE or not (wanted and self._is_quantised(name)):
            return stack
        if isinstance(source, Together) and source.transposed and not self.format.transposable:
            shape = (*source.shape[:-2], source.shape[-1], source.shape[-2])
            source = dataclasses.replace(source, shape=shape, transposed=False)
        stack = dataclasses.replace(stack, source=dataclasses.replace(source, format=self.format))
        return dataclasses.replace(stack, source=dataclasses.replace(source, format=tiled(stack)))

    def _lacks(self, name: str) -> bool:
        return self.tensors is not None and self.tensors.isdisjoint(
            [name, name + self.format.parts[0].suffix]
        )

    def _is_quantised(self, name: str, rows: int | None = None) -> bool:
        if self.format == DENSE:
            return False
        scales = self.format.parts[-1]
        if self.tensors is not None:
            return name + scales.suffix in self.tensors
        # Quantisers leave routers alone, and matrices that would not fill a block.
        if ROUTER.search(name) or (rows is not None and rows < scales.block[0]):
            return False
        module = name.removesuffix(".weight")
        spellings = [wrapper + module.removeprefix("model.") for wrapper in WRAPPERS]
        return not (module.endswith(self.skipped) or any(map(from_start(self.skipped).match, spellings)))


@functools.cache
def from_start(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """Matches the modules that these patterns name, and all within them."""
    return re.compile(rf"(?:{'|'.join(patterns) or '(?!)'})(?:(?<=\.)|(?=\.|$))")


def tiled(stored: Stored | StoredStack) -> WeightFormat:
    """The parameter's format, told which of a shard's weights are sure to share a scale."""
    if not isinstance(format := stored.format, Fp8):
        return format
    assert stored.columns is not None
    if isinstance(stored, Stored) or not isinstance(source := stored.source, Together):
        rows = run_length(stored.rows, format.block[0])
        return format.with_tile((rows, run_length((stored.columns,), format.block[1])))
    starts = frozenset(source.start(member, stored.members) for member in range(stored.members.size))
    joined = Joined(stored.rows, source.interleaved)
    first, second = (stored.columns, joined) if source.transposed else (joined, stored.columns)
    tile: Shape = run_length((first,), format.block[0], starts), run_length((second,), format.block[1])
    return format.with_tile((tile[1], tile[0]) if source.transposed else tile)


@functools.cache
def run_length(axes: tuple[Axis | Joined, ...], block: int, starts: Iterable[int] = (0,)) -> int:
    """The longest aligned runs of these joined axes that lie within one block, on every device.

    Each axis belongs to a tensor of its own, in which it may begin at any of `starts`.
    """
    edges, offset = [block], 0
    for axis in axes:
        for device in range(axis.devices):
            for start in {start % block for start in starts}:
                edges += [
                    offset,
                    *(offset + 1 + np.flatnonzero(np.diff((start + axis.indices(device)) // block))),
                ]
        offset += axis.local
    return int(np.gcd.reduce(edges))
