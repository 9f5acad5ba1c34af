"""transformers as a peer. llama.cpp takes too long to build for a test; its reports show equal tokens."""

import pytest

from harness.peers.peer import Lockstep
from harness.peers.transformers import Transformers
from infire_jax.bench.workloads import Workload
from tests.checkpoints import write_checkpoint
from tests.qwen3_5 import write_qwen3_5

pytestmark = pytest.mark.transformers


@pytest.mark.parametrize("write", [write_checkpoint, write_qwen3_5])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_the_loop_gives_the_tokens_of_a_model_with_no_cache_also_after_rewinding(tmp_path, write, cache):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(write(tmp_path), dtype=torch.float32)
    prompts = [[5, 6, 7], [9, 8, 1]]
    expected = torch.tensor(prompts)
    for _ in range(6):
        expected = torch.cat([expected, model(expected).logits[:, -1:].argmax(-1)], dim=1)
    settings = {"attention": "sdpa", "cache": cache, "experts": "eager", "dtype": "float32"}
    run = Lockstep(Transformers(tmp_path, threads=1).open(Workload(2, 3, 6), settings))
    for order in (1, 1, -1):
        assert [each.token_ids for each in run(prompts[::order], 6)][::order] == expected[:, 3:].tolist()
