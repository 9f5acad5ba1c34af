"""Grammars behind a router: it compiles them to refuse bad ones, and its decode workers enforce them."""

import re

import pytest

from infire_jax import InvalidRequest, SamplingParams
from tests.workers import Cable, Front, fall_idle

PAIRS = "([0-4][5-9]){60}"


def test_a_sample_resumed_on_another_worker_keeps_its_place_in_the_grammar(
    prefills, decodes, colocated, fresh_prompt, caplog
):
    prompt, params = fresh_prompt(20), SamplingParams(regex=PAIRS, seed=7, n=3, logprobs=1)
    with Cable(decodes[0]) as cable, Front(prefills, [cable, decodes[1]]) as front:
        cable.after(5000, cable.cut)
        outputs = front.client.generate(prompt, params).outputs
        assert fall_idle(front, *prefills, *decodes)
    assert f"the decode worker at {cable.address} was lost" in caplog.text
    assert outputs == colocated.generate(prompt, params).outputs
    assert all(re.fullmatch(PAIRS, output.text) and output.finish_reason == "stop" for output in outputs)


def test_a_matcher_that_fails_on_a_worker_ends_its_request_alone(prefills, decodes):
    with Front(prefills, decodes[:1]) as front:
        with pytest.raises(InvalidRequest, match="dictates more than"):
            front.client.generate("x", SamplingParams(regex="[xy]{3}a{20000}"))
        assert front.client.generate("x", SamplingParams(choices=["yes"])).text == "yes"
        assert fall_idle(front, *prefills, *decodes)
