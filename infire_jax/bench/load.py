"""A serving load: requests arrive at random, whether or not earlier ones have been answered."""

import itertools
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from infire_jax.bench.workloads import Reply, throughput


def arrivals(requests: int, rate: float) -> list[float]:
    """Poisson arrival times, stretched so that their mean rate is exact. All runs have the same pattern."""
    chance = random.Random(0)
    moments = [0, *itertools.accumulate(chance.expovariate(1) for _ in range(requests))]
    return [moment * requests / rate / moments[-1] for moment in moments[:-1]]


def waits(replies: Sequence[Reply]) -> dict[str, list[float]]:
    """The requests' waiting times, in milliseconds."""
    gaps = (pair for reply in replies for pair in itertools.pairwise(reply.times))
    return {
        "first_token_ms": [1000 * (reply.times[0] - reply.sent) for reply in replies],
        "between_tokens_ms": [1000 * (later - earlier) for earlier, later in gaps],
    }


def summary(replies: Sequence[Reply]) -> dict[str, Any]:
    percentiles = {
        name: {f"p{rank}": round(float(np.percentile(values, rank)), 2) for rank in (50, 99)}
        for name, values in waits(replies).items()
    }
    return {"tokens_per_second": round(throughput(replies), 2), **percentiles}
