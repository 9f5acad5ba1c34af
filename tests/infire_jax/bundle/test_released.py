"""Every release must read every bundle that an earlier one wrote. Never regenerate or edit released/.

Its expected.json describes the sources: their files' SHA-256, and log-probabilities from transformers
in float32. A new format version adds a folder.
"""

import hashlib
import json

import numpy as np
import pytest

import infire_jax
from tests.bundles import RELEASED, contents


@pytest.fixture(params=["v1"])
def released(request):
    folder = RELEASED / request.param
    return folder, json.loads((folder / "expected.json").read_bytes())


@pytest.mark.parametrize("name", ["llama", "dtypes"])
def test_a_released_bundle_exports_its_source(released, name, tmp_path):
    folder, expected = released
    infire_jax.export(folder / name, tmp_path)
    digests = {path: hashlib.sha256(data).hexdigest() for path, data in contents(tmp_path).items()}
    assert digests == expected["sha256"][name]


def test_a_released_bundle_runs_as_its_source_did_in_transformers(released):
    folder, expected = released
    params = infire_jax.SamplingParams(max_tokens=0, prompt_logprobs=0)
    with infire_jax.LLM(folder / "llama", max_num_seqs=1, max_model_len=64, kv_cache_tokens=64) as llm:
        result = llm.generate([expected["prompt"]], params)[0]
    # BF16 activations against float32; unrelated weights would be off by about 2.
    assert np.abs(np.subtract(result.prompt_logprobs[1:], expected["prompt_logprobs"])).mean() < 0.05
