"""What the engine has seen lately of hits and of costs. Old evidence fades, so no back-off is for ever."""

import bisect
import dataclasses
import statistics
from collections import deque

# Steps of similar sizes are timed together: 1, 2, 3, 4, 6, 8, 12 and so on.
SIZES = sorted({base << shift for base in (1, 3) for shift in range(24)})
TIMINGS = 5  # of each size
LEAST_TIMINGS = 2  # since a program's first run is slow
LIFETIME = 256  # steps
GROWTH = 0.15  # the power of its size by which a larger step is hoped to cost more, until it has been timed


@dataclasses.dataclass
class HitRate:
    half_life: float
    hits: float = 0.0
    trials: float = 0.0
    then: int = 0

    def add(self, hits: int, trials: int, now: int) -> None:
        kept = self._kept(now)
        self.hits, self.trials, self.then = kept * self.hits + hits, kept * self.trials + trials, now

    def estimate(self, prior: float, weight: float, now: int) -> float:
        """The hit rate, with the prior counted as `weight` trials."""
        kept = self._kept(now)
        return (kept * self.hits + prior * weight) / (kept * self.trials + weight)

    def _kept(self, now: int) -> float:
        return 0.5 ** ((now - self.then) / self.half_life)


def size_of(tokens: int) -> int:
    return SIZES[bisect.bisect_left(SIZES, tokens)]


class Costs:
    """The seconds of a step, by its tokens. They depend on the model, the device and the contexts."""

    def __init__(self) -> None:
        self._now = 0
        self._timings: dict[int, deque[float]] = {}
        self._timed: dict[int, int] = {}  # when last
        self._known: dict[int, float] = {}

    def tick(self) -> None:
        self._now += 1
        for size in [size for size, then in self._timed.items() if self._now - then > LIFETIME]:
            del self._timings[size], self._timed[size]
            self._known.pop(size, None)

    def add(self, tokens: int, seconds: float) -> None:
        size = size_of(tokens)
        timings = self._timings.setdefault(size, deque(maxlen=TIMINGS))
        timings.append(seconds)
        self._timed[size] = self._now
        if len(timings) >= LEAST_TIMINGS:
            self._known[size] = statistics.median_low(timings)

    def estimate(self, tokens: int) -> float:
        """A step's seconds: hopeful for a size not timed lately, so that it gets tried, and 0 if none was."""
        size, known = size_of(tokens), self._known
        if size in known:
            return min(seconds for other, seconds in known.items() if other >= size)
        below = max((other for other in known if other < size), default=None)
        above = min((other for other in known if other > size), default=None)
        least = known[below] * (size / below) ** GROWTH if below else 0.0
        return min(max(least, known[above] * size / above), known[above]) if above else least
