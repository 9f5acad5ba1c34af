"""A sliding window gives back the pages behind it."""

import pytest

from infire_jax import LLM, MeshSpec, SamplingParams, ShardingSpec
from infire_jax.contracts.kv_transfer import KVBlock, PrefillJob
from infire_serve.worker.packing import BlockPacker
from tests.checkpoints import write_checkpoint
from tests.reference import random_prompts

pytestmark = pytest.mark.optimized

WINDOW = {"sliding_window": 64, "max_position_embeddings": 4096, "num_hidden_layers": 2}
SIZES = {"max_model_len": 4096, "max_num_batched_tokens": 128, "max_num_seqs": 1}
PARAMS = SamplingParams(max_tokens=40, ignore_eos=True, temperature=0, logprobs=5)
(PROMPT,) = random_prompts(2000)


@pytest.fixture(scope="module", params=["every layer", "one of two layers"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("window")
    if request.param == "every layer":
        return write_checkpoint(folder, "mistral", **WINDOW), 512
    return write_checkpoint(folder, "qwen2", use_sliding_window=True, max_window_layers=1, **WINDOW), 2176


@pytest.fixture(scope="module")
def expected(model):
    """From a step that takes the whole prompt, in a pool that never has to take a page twice."""
    with LLM(model[0], **SIZES | {"max_num_batched_tokens": 2048}, kv_cache_tokens=4096) as llm:
        return llm.generate([PROMPT], PARAMS)[0].outputs


def test_a_prompt_far_longer_than_the_pool_is_answered_and_found_in_the_prefix_cache(model, expected):
    with LLM(model[0], kv_cache_tokens=model[1], **SIZES) as llm:
        first, again = (llm.generate([PROMPT], PARAMS)[0] for _ in range(2))
        assert first.outputs == again.outputs == expected
        assert again.usage.cached_tokens == 1984
        assert llm.memory().kv_cache_tokens == model[1]


def test_only_the_pages_within_the_window_travel_to_decode(model, expected):
    sharding = ShardingSpec(prefill=MeshSpec(), decode=MeshSpec())
    with LLM(model[0], sharding=sharding, kv_cache_tokens=model[1], **SIZES) as llm:
        assert llm.generate([PROMPT], PARAMS)[0].outputs == expected
        assert llm._engine._loops["decode"].stats().prefix_cache_hits == 0
        packer = BlockPacker(llm._engine.kv_layout)
        transfer = llm._engine.prefill(PrefillJob("", tuple(PROMPT), 0))
        sent = [packer.pack(item, compress=False) for item in transfer if isinstance(item, KVBlock)]
    # The last token sees the positions from 1,936 on, which lie in the last of 16 blocks.
    assert [any(block.pieces[2:]) for block in sent] == [False] * 15 + [True]
    assert [packer.unpack(block).layers[1] is None for block in sent] == [True] * 15 + [False]
