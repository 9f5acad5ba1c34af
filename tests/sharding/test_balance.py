import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from infire_sharding import Cost, ShardingError, balance, check_fit

costs = st.builds(Cost, st.integers(0, 9), st.integers(0, 9))


def slowest(layers, limits, first, last, counts):
    stages = [layers[begin:end] for begin, end in itertools.pairwise([0, *itertools.accumulate(counts)])]
    stages[0] = [first, *stages[0]]
    stages[-1] = [*stages[-1], last]
    fits = all(
        sum(cost.memory for cost in stage) <= limit for stage, limit in zip(stages, limits, strict=True)
    )
    return max(sum(cost.time for cost in stage) for stage in stages) if fits else math.inf


@given(
    st.lists(costs, min_size=4, max_size=7),
    st.lists(st.integers(5, 40), min_size=1, max_size=4),
    costs,
    costs,
)
def test_the_cut_is_as_good_as_the_best_of_all_cuts(layers, limits, first, last):
    problem = layers, limits, first, last
    cuts = [cut for cut in itertools.product(range(1, 8), repeat=len(limits)) if sum(cut) == len(layers)]
    best = min(slowest(*problem, cut) for cut in cuts)
    if best == math.inf:
        with pytest.raises(ShardingError, match="does not fit"):
            balance(*problem)
        with pytest.raises(ShardingError, match="has room for"):
            check_fit(*problem, cuts[0])
    else:
        assert balance(*problem) in cuts and slowest(*problem, balance(*problem)) == best
        check_fit(*problem, balance(*problem))
