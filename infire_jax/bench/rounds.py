"""Runs engines in turns, since a machine's speed drifts. A ratio is formed within each round."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict

from infire_jax.bench.workloads import Prompts, Reply, Runner
from infire_jax.progress import progress

WARM_UP_TOKENS = 3


class Spread(TypedDict):
    median: float
    least: float
    most: float


def alternate(
    title: str, runners: Mapping[str, Runner], prompts: Iterator[Prompts], count: int, rounds: int
) -> dict[str, list[list[Reply]]]:
    """Each engine's replies in each round, after a short one that is dropped. All get the same prompts."""
    replies: dict[str, list[list[Reply]]] = {name: [] for name in runners}
    with progress(title, (1 + rounds) * len(runners), "run") as bar:
        for index in range(1 + rounds):
            given = next(prompts)
            for name in reversed(list(runners)) if index % 2 else runners:
                replies[name].append(runners[name](given, count if index else min(count, WARM_UP_TOKENS)))
                bar.update()
    return {name: each[1:] for name, each in replies.items()}


def spread(values: Sequence[float], digits: int = 2) -> Spread:
    median, least, most = (round(pick(values), digits) for pick in (statistics.median, min, max))
    return Spread(median=median, least=least, most=most)


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> Spread:
    return spread([a / b for a, b in zip(ours, theirs, strict=True)], 3)


def equal_leading_tokens(ours: Sequence[list[Reply]], theirs: Sequence[list[Reply]]) -> int:
    """The longest common start of two engines' replies. It shows that they run the same model."""
    pairs = (pair for both in zip(ours, theirs, strict=True) for pair in zip(*both, strict=True))
    return max([*map(int.__eq__, a.token_ids, b.token_ids), False].index(False) for a, b in pairs)
