"""Tiny checkpoints of each family against transformers."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from infire_jax import LLM
from tests.checkpoints import write_checkpoint
from tests.reference import assert_within_bound, errors, random_prompts

pytestmark = pytest.mark.transformers

SIZES = {"max_num_seqs": 2, "max_num_batched_tokens": 16}  # one program of each kind, and many chunks
PROMPTS = random_prompts(96, 96)
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_bf16_checkpoint_is_as_close_to_float32_as_transformers_is(tmp_path, family):
    model = write_checkpoint(tmp_path, family, shards=3, tie_word_embeddings=family == "qwen2")
    with LLM(model, **SIZES) as llm:
        assert_within_bound(llm, model, PROMPTS, 48)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "num_key_value_heads": None}),
        (
            "mistral",
            {
                "sliding_window": 20,
                "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
            },
        ),
        ("qwen2", QWEN_WINDOW),
        ("qwen3", {"head_dim": 48, "attention_bias": True}),
    ],
)
def test_a_float32_checkpoint_is_not_rounded(tmp_path, caplog, family, settings):
    model = write_checkpoint(tmp_path, family, "float32", **settings)
    with LLM(model, **SIZES) as llm:
        for ours, _ in errors(llm, model, PROMPTS, 16, "float32").values():
            assert ours < 2e-5
    assert "stay dense" in caplog.text and "float32 is never rounded" in caplog.text


def test_a_float16_checkpoint_is_as_close_as_transformers_in_float16(tmp_path):
    model = write_checkpoint(tmp_path, dtype="float16")
    with LLM(model, **SIZES) as llm:
        for ours, theirs in errors(llm, model, PROMPTS, 48, "float16").values():
            assert ours <= theirs


def test_the_reference_kernels_meet_the_same_bound(tmp_path):
    model = write_checkpoint(tmp_path)
    with LLM(model, kernels="reference", **SIZES) as llm:
        assert llm.memory().weight_bytes < 0.77 * llm.memory().dense_weight_bytes
        assert_within_bound(llm, model, PROMPTS, 48)


def test_a_head_that_differs_from_the_embedding_unties_them(tmp_path, caplog):
    model = write_checkpoint(tmp_path, tie_word_embeddings=True)
    tensors = load_file(model / "model.safetensors")
    tensors["lm_head.weight"] = np.roll(tensors["model.embed_tokens.weight"], 1, axis=0)
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    with LLM(model, **SIZES) as llm:
        assert_within_bound(llm, model, PROMPTS, 16)
    assert "lm_head.weight differs" in caplog.text
