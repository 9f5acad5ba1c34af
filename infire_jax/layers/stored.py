"""What a parameter holds until it is loaded: which tensors of the checkpoint it is made of."""

import dataclasses
from typing import ClassVar

from infire_sharding import Axis
from unweight.formats import DENSE, WeightFormat

LORA_A, LORA_B = ".lora_A.weight", ".lora_B.weight"


@dataclasses.dataclass(frozen=True)
class Stored:
    """The named tensors, joined along their first axes. A matrix has `columns`, and a vector has none."""

    names: tuple[str, ...]
    rows: tuple[Axis, ...]
    columns: Axis | None = None
    format: WeightFormat = DENSE  # in the checkpoint

    @property
    def local_shape(self) -> tuple[int, ...]:
        return (sum(axis.local for axis in self.rows), *([self.columns.local] if self.columns else []))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each of the parameter's tensors in the checkpoint."""
        return {
            name + part.suffix: part.shape_for(axis.size, self.columns.size) if self.columns else (axis.size,)
            for name, axis in zip(self.names, self.rows, strict=True)
            for part in self.format.parts
        }


@dataclasses.dataclass(frozen=True)
class Apart:
    """A stack whose members are linear layers of their own. `{}` in a name is the member's number."""

    layers: tuple[str, ...]  # one for each axis of rows
    format: WeightFormat = DENSE


@dataclasses.dataclass(frozen=True)
class Together:
    """A stack whose members lie in one tensor, in equal slabs along its first axis.

    A member takes the rows that it needs from its slab, after the first `skip`.
    """

    name: str
    shape: tuple[int, ...]
    skip: int = 0
    transposed: bool = False  # those rows are the member's columns
    format: ClassVar[WeightFormat] = DENSE


@dataclasses.dataclass(frozen=True)
class StoredStack:
    """A matrix for each of `members`, with `rows` joined as in `Stored`."""

    source: Apart | Together
    members: Axis
    rows: tuple[Axis, ...]
    columns: Axis

    @property
    def format(self) -> WeightFormat:
        return self.source.format

    @property
    def local_shape(self) -> tuple[int, int]:
        """The shape of one device's shard of one member."""
        return sum(axis.local for axis in self.rows), self.columns.local

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        if isinstance(self.source, Together):
            return {self.source.name: self.source.shape}
        return {
            f"{layer.format(member)}.weight{part.suffix}": part.shape_for(axis.size, self.columns.size)
            for member in range(self.members.size)
            for layer, axis in zip(self.source.layers, self.rows, strict=True)
            for part in self.format.parts
        }
