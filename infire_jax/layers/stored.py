"""What a parameter holds until it is loaded: which tensors of the checkpoint it is made of."""

import dataclasses

from infire_sharding import Axis

# How compressed-tensors stores a linear layer in INT4.
CODES, SCALES, UNPACKED_SHAPE = ".weight_packed", ".weight_scale", ".weight_shape"
CODES_A_WORD = 8
INT4_GROUP = 32  # weights to a scale
LORA_A, LORA_B = ".lora_A.weight", ".lora_B.weight"


@dataclasses.dataclass(frozen=True)
class Stored:
    """The named tensors, joined along their first axes. A matrix has `columns`, and a vector has none."""

    names: tuple[str, ...]
    rows: tuple[Axis, ...]
    columns: Axis | None = None

    @property
    def local_shape(self) -> tuple[int, ...]:
        return (sum(axis.local for axis in self.rows), *([self.columns.local] if self.columns else []))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the tensors in the checkpoint."""
        rest = [self.columns.size] if self.columns else []
        return {name: (axis.size, *rest) for name, axis in zip(self.names, self.rows, strict=True)}


@dataclasses.dataclass(frozen=True)
class Apart:
    """Each member of a stack is made of linear layers of its own. `{}` in a name is the member's number."""

    layers: tuple[str, ...]  # one for each axis of rows
    int4: bool = False


@dataclasses.dataclass(frozen=True)
class Together:
    """One tensor holds every member of a stack, in equal slabs along its first axis.

    A member takes the rows that it needs from its slab, after the first `skip`.
    """

    name: str
    shape: tuple[int, ...]
    skip: int = 0
    transposed: bool = False  # those rows are the member's columns


@dataclasses.dataclass(frozen=True)
class StoredStack:
    """A matrix for each of `members`, with `rows` joined as in `Stored`."""

    source: Apart | Together
    members: Axis
    rows: tuple[Axis, ...]
    columns: Axis

    @property
    def int4(self) -> bool:
        return isinstance(self.source, Apart) and self.source.int4

    @property
    def local_shape(self) -> tuple[int, int]:
        """Of one member."""
        return sum(axis.local for axis in self.rows), self.columns.local

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        if isinstance(self.source, Together):
            return {self.source.name: self.source.shape}
        packing = {CODES: CODES_A_WORD, SCALES: INT4_GROUP} if self.int4 else {".weight": 1}
        return {
            layer.format(member) + suffix: (axis.size, self.columns.size // weights)
            for member in range(self.members.size)
            for layer, axis in zip(self.source.layers, self.rows, strict=True)
            for suffix, weights in packing.items()
        }
