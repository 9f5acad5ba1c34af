"""Cuts a list of layers into pipeline stages."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

from infire_sharding.spec import ShardingError


@dataclasses.dataclass(frozen=True)
class Cost:
    """A layer's cost on one device: time in any unit, and bytes."""

    time: float = 0
    memory: float = 0


def balance(layers: Sequence[Cost], limits: Sequence[float], first: Cost, last: Cost) -> tuple[int, ...]:
    """The number of layers in each stage that makes the slowest stage fastest.

    `limits` has each stage's memory. The first stage also bears `first`, and the last `last`. There
    are at least as many layers as stages.
    """
    stages = len(limits)
    times = [0, *itertools.accumulate(layer.time for layer in layers)]
    memories = [0, *itertools.accumulate(layer.memory for layer in layers)]

    def time_of(stage: int, span: range) -> float:
        begin, end = span.start, span.stop
        ends = [first] * (stage == 0) + [last] * (stage == stages - 1)
        fits = memories[end] - memories[begin] + sum(cost.memory for cost in ends) <= limits[stage]
        return times[end] - times[begin] + sum(cost.time for cost in ends) if fits else math.inf

    slowest, counts = cheapest_cut(len(layers), stages, time_of)
    if slowest == math.inf:
        needed = (memories[-1] + first.memory + last.memory) / 2**30
        room = " + ".join(f"{limit / 2**30:.2f}" for limit in limits)
        raise ShardingError(
            f"the model does not fit: one device of each stage would hold {needed:.2f} GiB between them,"
            f" and no cut stays within their {room} GiB; use more devices"
        )
    return counts


def cheapest_cut(
    layers: int, stages: int, cost: Callable[[int, range], float]
) -> tuple[float, tuple[int, ...]]:
    """The least that the dearest stage can cost, and the layers in each. `cost` takes a stage and a span."""
    # For each number of layers placed so far: the dearest stage, the sum of squares that evens out the
    # others, and the cut.
    best: dict[int, tuple[float, float, tuple[int, ...]]] = {0: (0, 0, ())}
    for stage in range(stages):
        best = {
            end: min(
                (max(dearest, own), squares + own**2, (*counts, end - begin))
                for begin, (dearest, squares, counts) in best.items()
                if begin < end
                for own in [cost(stage, range(begin, end))]
            )
            for end in range(stage + 1, layers + 1)
        }
    dearest, _, counts = best[layers]
    return dearest, counts


def spans_of(counts: Sequence[int]) -> list[range]:
    return [range(*span) for span in itertools.pairwise([0, *itertools.accumulate(counts)])]


def check_fit(
    layers: Sequence[Cost], limits: Sequence[float], first: Cost, last: Cost, counts: Sequence[int]
) -> None:
    """Refuse a cut that was chosen by hand, if a stage's weights exceed its memory."""
    for stage, span in enumerate(spans_of(counts)):
        held = [
            *layers[span.start : span.stop],
            *[first] * (stage == 0),
            *[last] * (stage == len(counts) - 1),
        ]
        if (needed := sum(cost.memory for cost in held)) > limits[stage]:
            raise ShardingError(
                f"stage_layers puts {needed / 2**30:.2f} GiB on each device of stage {stage}, which has room"
                f" for {limits[stage] / 2**30:.2f}; leave stage_layers out to have the stages balanced"
            )
