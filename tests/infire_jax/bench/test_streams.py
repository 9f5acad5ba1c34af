import pytest

from infire_jax import InvalidRequest, SamplingParams
from infire_jax.bench.streams import stream_all
from tests.entry_points import CONTEXT


def test_each_token_gets_a_time_and_a_request_counts_from_when_it_was_due(door, served_llm):
    prompts = [[5, 6, 7], [9, 8]]
    replies = stream_all(door, prompts, 5, arrivals=[0, 0.05])
    expected = served_llm.generate(prompts, SamplingParams(max_tokens=5, temperature=0, ignore_eos=True))
    assert [each.token_ids for each in replies] == [each.token_ids for each in expected]
    assert replies[1].sent - replies[0].sent == pytest.approx(0.05)
    assert all(len(each.times) == 5 and each.sent < each.times[0] < each.times[-1] for each in replies)


def test_a_failed_request_ends_the_others_and_those_to_come(served_client, falls_idle):
    with pytest.raises(InvalidRequest, match="vocabulary"):
        stream_all(served_client, [[1], [10**6], [2]], CONTEXT - 100, arrivals=[0, 0, 3600])
    assert falls_idle()
