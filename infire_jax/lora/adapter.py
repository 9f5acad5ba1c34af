"""An adapter on the host."""

from __future__ import annotations

import dataclasses
import hashlib
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the command line reads DEFAULT_RANK, even for --version
    import numpy as np

DEFAULT_RANK = 8


@dataclasses.dataclass(frozen=True)
class Factors:
    """The float32 update of one projection, whose matrix `w` then acts as `w + scale * b @ a`."""

    a: np.ndarray  # [rank, in]
    b: np.ndarray  # [out, rank]
    scale: float

    @property
    def rank(self) -> int:
        return len(self.a)


@dataclasses.dataclass(frozen=True)
class Adapter:
    factors: Mapping[str, Factors]  # by the projection's name in the checkpoint, less ".weight"
    base_name: str | None
    base_fingerprint: str | None = None  # PEFT records none
    source: str = ""  # where it was read from
    base_revision: str | None = None

    def digest(self) -> str:
        """A hash of everything in the adapter that changes a result."""
        digest = hashlib.blake2b(digest_size=8)
        for name, each in sorted(self.factors.items()):
            digest.update(
                f"{name} {each.rank} {each.scale:.12g}".encode() + each.a.tobytes() + each.b.tobytes()
            )
        return digest.hexdigest()


def scale_of(alpha: float, rank: int, rslora: bool) -> float:
    return alpha / (math.sqrt(rank) if rslora else rank)
