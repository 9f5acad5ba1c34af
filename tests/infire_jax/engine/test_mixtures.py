"""Experts, chunked layers and the latent cache keep the engine's promise of the same bits in any setting."""

import pytest

from infire_jax import LLM, MeshSpec, SamplingParams, ShardingSpec
from tests.mixtures import write_mixture
from tests.reference import random_prompts
from tests.workers import eventually

pytestmark = [pytest.mark.optimized, pytest.mark.slow]

PROMPTS = random_prompts(1, 33, 70, 150)
PARAMS = SamplingParams(max_tokens=60, ignore_eos=True, seed=7, logprobs=20)
SETTINGS = {
    "llama4_text": {"num_hidden_layers": 3, "no_rope_layers": [1, 1, 0], "attention_chunk_size": 40},
    "kimi_k2": {},
}


def bits(results):
    return [(result.token_ids, result.logprobs, result.top_logprobs) for result in results]


@pytest.fixture(scope="module", params=list(SETTINGS))
def family(request):
    return request.param


@pytest.fixture(scope="module")
def alone(family, tmp_path_factory):
    model = write_mixture(tmp_path_factory.mktemp(family), family, **SETTINGS[family])
    with LLM(model, max_num_seqs=1, max_num_batched_tokens=16, kv_cache_tokens=2048) as llm:
        yield llm, bits(llm.generate(PROMPTS, PARAMS))


def test_prefill_and_the_prefix_cache_give_what_decode_gave(alone):
    llm, expected = alone
    again = llm.generate(PROMPTS, PARAMS)
    assert bits(again) == expected and again[-1].usage.cached_tokens == 144
    (scored,) = llm.generate([PROMPTS[2] + expected[2][0]], SamplingParams(max_tokens=0, prompt_logprobs=20))
    assert scored.prompt_top_logprobs[-60:] == expected[2][2]


def test_dense_weights_in_a_batch_handed_over_and_preempted(family, alone, tmp_path):
    """The checkpoint is the language model alone, with its INT4 unpacked."""
    model = write_mixture(tmp_path, family, published=False, **SETTINGS[family])
    tokens = 272 if family == "llama4_text" else 224  # room to admit several, but not for all to finish
    sizes = {"max_num_seqs": 3, "max_num_batched_tokens": 13, "kv_cache_tokens": tokens}
    with LLM(
        model, weights="dense", sharding=ShardingSpec(prefill=MeshSpec(), decode=MeshSpec()), **sizes
    ) as llm:

        def preempts():
            assert bits(llm.generate(PROMPTS, PARAMS)) == alone[1]
            return llm._engine.stats().preemptions

        preempts()  # while programs compile, and with nothing in the prefix cache
        assert eventually(preempts)  # how far the sequences overlap depends on the two meshes' threads
        # All pages for a layer that keeps them, and 4 for each that has a chunk of 40; and the null page.
        pages, values = (17 + 2 * 4, 2 * 2 * 32) if family == "llama4_text" else (14, 2 * (64 + 16))
        assert llm.stages()[-1].kv_cache_bytes == (pages + 1) * 16 * values * 2
