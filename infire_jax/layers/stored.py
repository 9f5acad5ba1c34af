"""What a parameter holds until it is loaded: which tensors of the checkpoint it is made of."""

import dataclasses

from sharding import Axis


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
