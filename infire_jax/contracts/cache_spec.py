"""`CacheSpec`: what a layer keeps of a sequence."""

import dataclasses
from collections.abc import Sequence

ROW_BYTES = 512  # each head of a recurrent state takes whole rows of this size


def rows_of(size: int) -> int:
    """The rows of a head with so many float32 numbers."""
    return -(-4 * size // ROW_BYTES)


@dataclasses.dataclass(frozen=True)
class CacheSpec:
    """What a layer keeps of a sequence. By default, the keys and values of every position.

    A recurrent layer keeps one `state` in their place, whatever the length, and declares its `state_parts`.
    """

    window: int | None = None  # a token sees this many positions, its own among them
    chunk: int | None = None  # a token sees only its own block of this many positions
    state: bool = False
    source: int | None = None  # it keeps nothing, and reads the cache of this earlier layer

    def first_seen(self, position: int) -> int:
        """The first position whose page the token at `position` needs."""
        if self.chunk:
            return position // self.chunk * self.chunk
        return max(position - self.window + 1, 0) if self.window else 0

    def needs_block(self, stop: int, position: int) -> bool:
        """Whether the token at `position` needs anything of a transferred block that ends at `stop`."""
        return stop == position if self.state else self.first_seen(position) < stop


FULL = CacheSpec()


def joined_layers(specs: Sequence[CacheSpec]) -> frozenset[int]:
    """The layers at which no pipeline stage can begin, since a cache from before them is still to be read."""
    return frozenset(
        joined
        for layer, spec in enumerate(specs)
        if spec.source is not None
        for joined in range(spec.source + 1, layer + 1)
    )
