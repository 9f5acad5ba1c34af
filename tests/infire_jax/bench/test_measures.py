"""The arithmetic of a benchmark, on replies whose times are given."""

import itertools
import statistics

import pytest

from infire_jax.bench import load, rounds
from infire_jax.bench.prose import Prose
from infire_jax.bench.workloads import Reply, Workload, throughput


def reply(sent, *times, ids=()):
    return Reply(sent, list(times), list(ids))


def test_prefill_counts_the_prompt_and_decode_starts_after_the_last_first_token():
    assert Workload(1, 512, 1).speed([reply(10, 14)]) == 128
    assert Workload(1, 16, 3).speed([reply(0, 9, 9.25, 9.5)]) == 4
    staggered = [reply(0, 1, 2, 4, 5), reply(0, 3, 4, 5, 7)]
    assert Workload(2, 16, 4).speed(staggered) == 5 / 4
    assert throughput(staggered) == 8 / 7


def test_a_load_reports_percentiles_of_waits_within_each_reply():
    replies = [reply(index, index + index / 1000, index + index / 1000 + 0.02) for index in range(101)]
    summary = load.summary(replies)
    assert summary["first_token_ms"] == {"p50": 50, "p99": 99}
    assert summary["between_tokens_ms"] == {"p50": 20, "p99": 20}


def test_arrivals_have_the_asked_rate_and_exponential_gaps():
    moments = load.arrivals(2000, rate=4)
    gaps = [b - a for a, b in itertools.pairwise(moments)]
    assert (len(moments), moments[0]) == (2000, 0) and min(gaps) >= 0
    assert statistics.mean(gaps) == pytest.approx(0.25, rel=0.01)
    assert statistics.median(gaps) == pytest.approx(0.25 * 0.693, rel=0.1)
    assert load.arrivals(1, rate=4) == [0]


def test_engines_take_turns_on_the_same_prompts_and_the_first_round_is_dropped():
    calls = []

    def engine(name):
        return lambda prompts, count: calls.append((name, prompts, count)) or prompts

    replies = rounds.alternate("", {"a": engine("a"), "b": engine("b")}, itertools.count(), 9, rounds=2)
    assert calls == [("a", 0, 3), ("b", 0, 3), ("b", 1, 9), ("a", 1, 9), ("a", 2, 9), ("b", 2, 9)]
    assert replies == {"a": [1, 2], "b": [1, 2]}


def test_a_ratio_is_formed_within_each_round():
    assert rounds.ratio([2, 30, 4], [1, 10, 8]) == {"median": 2, "least": 0.5, "most": 3}
    assert rounds.equal_leading_tokens([[reply(0, ids=[1, 2, 3])]], [[reply(0, ids=[1, 5, 3])]]) == 1


def test_no_prompt_begins_like_another_unless_the_workload_repeats_it():
    prose = Prose(lambda text: list(text[:500].encode()), seed=0)
    fresh = [each for prompts in itertools.islice(Workload(50, 700, 1).prompts(prose), 8) for each in prompts]
    assert {len(each) for each in fresh} == {700}
    assert len({tuple(each[:16]) for each in fresh}) == 400
    first, second = itertools.islice(Workload(1, 20, 2, repeats_prompt=True).prompts(prose), 2)
    assert first == second
