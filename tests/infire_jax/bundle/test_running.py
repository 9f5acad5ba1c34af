"""The engine cannot tell a bundle from its source."""

import pytest

from infire_jax import LLM, SamplingParams

# Every id goes in, so every row of the embedding counts, and every logit goes into each log-probability.
PROMPT = list(range(320))
PARAMS = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=20, prompt_logprobs=0)


def scores(model, **options):
    with LLM(model, max_num_seqs=1, max_model_len=384, kv_cache_tokens=384, **options) as llm:
        result = llm.generate([PROMPT], PARAMS)[0]
    return result.prompt_logprobs, result.token_ids, result.logprobs, result.top_logprobs


@pytest.mark.parametrize("tensor", [1, 2])
def test_a_bundle_and_its_source_give_identical_logits(model, bundle, tensor):
    expected = scores(model, tensor_parallel_size=tensor)
    assert len(set(expected[0])) > len(PROMPT) / 2
    assert scores(bundle, tensor_parallel_size=tensor) == expected
