"""Reading config.json."""

import numpy as np
import pytest

from infire_jax import CheckpointError
from infire_jax.models import read_config
from tests.full_size import KIMI, SCOUT, changed
from tests.mixtures import INT4, INT4_WEIGHTS

CONFIG = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 320,
    "max_position_embeddings": 8192,
}
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 1024,
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 2048}


@pytest.mark.transformers
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"rope_theta": 100000},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 100000}},
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
        {"rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rope_scaling": {"type": "yarn", **YARN}},
        {
            "rope_scaling": {
                "rope_type": "yarn",
                **YARN,
                "mscale": 1.0,
                "mscale_all_dim": 0.5,
                "beta_fast": 16.0,
            }
        },
        {"rope_scaling": {"rope_type": "yarn", **YARN, "attention_factor": 1.3, "truncate": False}},
    ],
    ids=str,
)
def test_every_spelling_of_rope_gives_the_frequencies_of_transformers(settings):
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

    rope = read_config(CONFIG | settings).rope
    expected = LlamaRotaryEmbedding(LlamaConfig.from_dict(CONFIG | settings))
    np.testing.assert_allclose(rope.frequencies, expected.inv_freq.numpy(), rtol=1e-6)
    assert rope.gain == pytest.approx(expected.attention_scaling)


@pytest.mark.parametrize(("more", "context"), [({}, 8192), ({"original_max_position_embeddings": 512}, 2048)])
def test_linear_scaling_stretches_the_context_that_was_trained(more, context):
    settings = {"max_position_embeddings": 2048, "rope_scaling": {"type": "linear", "factor": 4.0, **more}}
    assert read_config(CONFIG | settings).context == context


def test_llama3_scaling_with_equal_factors_is_a_step():
    scaling = {"rope_type": "llama3", **LLAMA3, "high_freq_factor": 1.0}
    plain, scaled = (
        np.array(read_config(CONFIG | more).rope.frequencies) for more in ({}, {"rope_scaling": scaling})
    )
    np.testing.assert_allclose(scaled, np.where(2 * np.pi / plain > 1024, plain / 8, plain))


def test_yarn_extends_the_context():
    assert read_config(CONFIG | {"rope_scaling": {"type": "yarn", "factor": 4.0}}).context == 4 * 8192


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'.*llama"),
        ({"model_type": None}, "model_type is missing"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_scaling.type is 'longrope'"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1}}}, "rope_parameters.full_attention"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method is 'awq'"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"hidden_size": "256"}, "hidden_size is '256'"),
        ({"vocab_size": None}, "vocab_size is missing"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3"),
    ],
)
def test_a_setting_that_is_wrong_or_not_implemented_is_refused_by_name(settings, message):
    with pytest.raises(CheckpointError, match=message):
        read_config(CONFIG | settings)


def int4(weights=None, **group):
    return INT4 | {"config_groups": {"all": {"weights": INT4_WEIGHTS | (weights or {}), **group}}}


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (KIMI, {"quantization_config": {"quant_method": "gptq"}}, "quant_method is 'gptq'"),
        (KIMI, {"quantization_config": INT4 | {"format": "nvfp4-pack-quantized"}}, "format is 'nvfp4"),
        (KIMI, {"quantization_config": int4({"group_size": 128})}, "group_size is 128"),
        (KIMI, {"quantization_config": int4({"symmetric": False})}, "symmetric is False"),
        (KIMI, {"quantization_config": int4({"actorder": "group"})}, "actorder is 'group'"),
        (KIMI, {"quantization_config": int4(input_activations={"num_bits": 8})}, "input_activations"),
        (KIMI, {"quantization_config": INT4 | {"ignore": ["lm_head"]}}, "leaves attention quantised"),
        (KIMI, {"scoring_func": "softmax"}, "text_config.scoring_func is 'softmax'"),
        (KIMI, {"n_group": 5}, "n_group is 5"),
        (SCOUT, {"quantization_config": INT4}, "quant_method is 'compressed-tensors'"),
        (SCOUT, {"num_experts_per_tok": 17}, "at most the 16 experts"),
        (SCOUT, {"no_rope_layers": [1, 0]}, "an entry for each of the 48 layers"),
    ],
)
def test_so_is_one_of_a_mixture_of_experts(config, settings, message):
    with pytest.raises(CheckpointError, match=message):
        read_config(changed(config, **settings))
