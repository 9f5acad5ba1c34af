"""Greedy decoding with penalties, against their formulas applied to the logits of transformers."""

import numpy as np
import pytest

from infire_jax import LLM, SamplingParams
from infire_jax.runner import stage
from tests.checkpoints import EOS_ID, write_checkpoint
from tests.reference import random_prompts, transformers_model

PROMPTS = random_prompts(40, 3)


@pytest.fixture(scope="module", params=[1, 3], ids="tensor {}".format)
def llm(request, tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("penalties"), dtype="float32")
    with LLM(model, max_num_seqs=2, max_num_batched_tokens=16, tensor_parallel_size=request.param) as llm:
        yield llm


def expected_tokens(
    model, prompt, repetition_penalty=1, presence_penalty=0, frequency_penalty=0, logit_bias=(), min_tokens=0
):
    import torch

    new = []
    while len(new) < 40 and EOS_ID not in new:
        with torch.no_grad():
            logits = transformers_model(model, "float32")(torch.tensor([prompt + new])).logits[0, -1].numpy()
        seen = list({*prompt, *new})
        logits[seen] = np.where(
            logits[seen] > 0, logits[seen] / repetition_penalty, logits[seen] * repetition_penalty
        )
        counts = np.bincount(new, minlength=len(logits))
        logits -= frequency_penalty * counts + presence_penalty * (counts > 0)
        for token in logit_bias:
            logits[token] += logit_bias[token]
        if len(new) < min_tokens:
            logits[EOS_ID] = -np.inf
        new.append(int(logits.argmax()))
    return new


@pytest.mark.transformers
@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.8},
        {"presence_penalty": -2.0},
        {"frequency_penalty": 1.5, "logit_bias": {5: 9.0, 319: 6.0}, "repetition_penalty": 0.8},
        {"logit_bias": {EOS_ID: 100.0}, "min_tokens": 7},
    ],
    ids=str,
)
def test_penalties_follow_their_formulas(llm, settings):
    model = str(llm._text_engine.engine.info.folder)
    results = llm.generate(PROMPTS, SamplingParams(max_tokens=40, temperature=0, **settings))
    expected = [expected_tokens(model, prompt, **settings) for prompt in PROMPTS]
    assert [result.token_ids for result in results] == expected
    assert expected[0] != expected_tokens(model, PROMPTS[0])


def test_changes_that_outnumber_one_call_are_spread_over_several(llm, monkeypatch):
    params = SamplingParams(max_tokens=12, seed=3, repetition_penalty=3.0, logprobs=2, regex="[a-z]{40}")
    expected = llm.generate(PROMPTS, params)
    calls, in_calls = [], stage.in_calls

    def in_short_calls(changes, size):
        for start in range(0, changes.shape[1], 16):
            calls.append(size)
            yield from in_calls(changes[:, start : start + 16], size)

    monkeypatch.setattr(stage, "in_calls", in_short_calls)
    assert [each.outputs for each in llm.generate(PROMPTS, params)] == [each.outputs for each in expected]
    assert len(calls) > 2 * 12
