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

    A recurrent layer keeps a `state` in their place. Each of its pages holds the state after the last token
    of that page, so a full page is a snapshot, from which the prefix cache or a preempted sequence goes on.
    """

    window: int | None = None  # a token sees this many positions, its own among them
    chunk: int | None = None  # a token sees only its own block of this many positions
    state: int | None = None  # the float32 numbers of each head's state
    source: int | None = None  # it keeps nothing, and reads the cache of this earlier layer

    @property
    def sliding(self) -> int | None:
        """The positions whose pages a token needs, if those move on with it."""
        return 2 if self.state else self.window

    def first_seen(self, position: int) -> int:
        """The first position whose page the token at `position` needs."""
        if self.chunk:
            return position // self.chunk * self.chunk
        return max(position - self.sliding + 1, 0) if self.sliding else 0


FULL = CacheSpec()


def joined_layers(specs: Sequence[CacheSpec]) -> frozenset[int]:
    """The layers at which no pipeline stage can begin, since a cache from before them is still to be read."""
    return frozenset(
        joined
        for layer, spec in enumerate(specs)
        if spec.source is not None
        for joined in range(spec.source + 1, layer + 1)
    )
