"""Tiny SmolLM3 checkpoints against transformers."""

import pytest

from infire_jax import LLM
from infire_jax.errors import CheckpointError
from infire_jax.models import read_config
from tests.checkpoints import base_config, edit_json, write_checkpoint
from tests.reference import assert_within_bound, errors, random_prompts

pytestmark = pytest.mark.transformers

SIZES = {"max_num_seqs": 2, "max_num_batched_tokens": 16}
PROMPTS = random_prompts(64, 64)
FAMILY = {"model_type": "smollm3", "architectures": ["SmolLM3ForCausalLM"], "pad_token_id": None}
WINDOW = {"use_sliding_window": True, "sliding_window": 20}


def write_smollm3(folder, dtype, remove=(), **settings):
    """It has Llama's tensors."""
    write_checkpoint(folder, "llama", dtype, **settings)
    edit_json(folder / "config.json", remove, **FAMILY)
    return folder


def test_a_bf16_checkpoint_is_as_close_to_float32_as_transformers_is(tmp_path):
    model = write_smollm3(tmp_path, "bfloat16", no_rope_layers=[1, 0], tie_word_embeddings=True)
    with LLM(model, **SIZES) as llm:
        assert_within_bound(llm, model, PROMPTS, 32)


def test_a_float32_checkpoint_with_a_window_biases_and_defaults_matches(tmp_path):
    settings = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, **WINDOW}
    silent = ("rope_theta", "tie_word_embeddings")
    model = write_smollm3(tmp_path, "float32", silent, no_rope_layer_interval=2, **settings)
    with LLM(model, **SIZES) as llm:
        for ours, _ in errors(llm, model, PROMPTS, 16, "float32").values():
            assert ours < 2e-5


@pytest.mark.parametrize(
    "settings",
    [
        {},
        WINDOW,
        {"sliding_window": 20},
        {"use_sliding_window": True},
        {"no_rope_layer_interval": 3, **WINDOW},
        {"no_rope_layers": [0, 1, 1, 0, 1, 1, 1, 1], **WINDOW},
        {"layer_types": ["sliding_attention", "full_attention"] * 4, **WINDOW},
        {"layer_types": ["sliding_attention", "full_attention"] * 4, "sliding_window": 20},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_each_layer_has_the_rope_and_the_window_that_transformers_gives_it(settings):
    from transformers import SmolLM3Config

    values = base_config("smollm3", "float32") | {"num_hidden_layers": 8} | settings
    theirs = SmolLM3Config.from_dict(dict(values))
    assert [(each.rotated, each.window) for each in read_config(values).attention] == [
        (bool(rope), theirs.sliding_window if kind == "sliding_attention" else None)
        for rope, kind in zip(theirs.no_rope_layers, theirs.layer_types, strict=True)
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"no_rope_layers": [1]}, "no_rope_layers .* each of the 2 layers"),
        ({"layer_types": ["sliding_attention"] * 2}, "sliding_window is missing"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(settings, message):
    with pytest.raises(CheckpointError, match=message):
        read_config(base_config("smollm3", "float32") | settings)
