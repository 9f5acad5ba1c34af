"""What an attention layer keeps of a sequence."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class CacheSpec:
    """The earlier positions that a layer attends to, and so has to keep. By default, all of them."""

    window: int | None = None  # a token sees this many positions, its own among them
    chunk: int | None = None  # a token sees only its own block of this many positions

    def first_seen(self, position: int) -> int:
        """The first position that the token at `position` attends to."""
        if self.chunk:
            return position // self.chunk * self.chunk
        return max(position - self.window + 1, 0) if self.window else 0


FULL = CacheSpec()
