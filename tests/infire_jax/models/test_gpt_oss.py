"""Tiny gpt-oss checkpoints against transformers."""

import dataclasses

import pytest

from infire_jax import MeshSpec, ShardingSpec
from infire_jax.engine.config import EngineConfig
from infire_jax.errors import CheckpointError
from infire_jax.models import read_config
from infire_jax.planner.hardware import Hardware
from infire_jax.planner.plan import plan
from tests.checkpoints import write_json
from tests.families import TINY, Family, filling, setting
from tests.quantised import MXFP4, to_mxfp4

pytestmark = pytest.mark.transformers

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "truncate": False}
CONFIG = {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "hidden_size": 160,  # like the published 2,880, it is no multiple of 128
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "sliding_window": 20,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "swiglu_limit": 1.5,
    "rope_theta": 1000.0,
    "rope_scaling": YARN,
}
DENSE = Family(CONFIG, adjust=lambda name, value: 6 * value + 2 if name.endswith("sinks") else value)
PACKED = dataclasses.replace(DENSE, quantization=MXFP4, quantise=to_mxfp4)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return DENSE.write(tmp_path_factory.mktemp("gpt_oss"))


@pytest.fixture(scope="module")
def run(checkpoint):
    return checkpoint.assert_matches()


def gate_then_up(model):
    for layer in model.model.layers:
        for each in (layer.mlp.experts.gate_up_proj, layer.mlp.experts.gate_up_proj_bias):
            each.data = each.data.unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2)


def gating(*, below=None, one=1):
    def apply(both):
        gate, up = both[..., ::2].clamp(below, 1.5), both[..., 1::2].clamp(-1.5, 1.5)
        return gate * (1.702 * gate).sigmoid() * (up + one)

    return setting("experts", _apply_gate=apply)


def softmax_over_all(model):
    for layer in model.model.layers:
        layer.mlp.router.register_forward_hook(
            lambda _, inputs, outputs: (outputs[0], outputs[0].softmax(-1).gather(1, outputs[2]), outputs[2])
        )


WITHOUT = {
    "sinks": filling("sinks", -1e4),
    "a sink for each head": filling("sinks", 2),
    "the window's length": {"sliding_window": 21},
    "full layers": {"layer_types": ["sliding_attention"] * 2},
    "YaRN without truncation": {"rope_scaling": YARN | {"truncate": True}},
    "YaRN's gain": {"rope_scaling": YARN | {"attention_factor": 1.0}},
    **{name: filling(name, 0) for name in ("q_proj.bias", "v_proj.bias", "o_proj.bias", "router.bias")},
    **{name: filling(name, 0) for name in ("gate_up_proj_bias", "down_proj_bias")},
    "interleaved gates": gate_then_up,
    "the clamp": {"swiglu_limit": 100.0},
    "no clamp below the gate": gating(below=-1.5),
    "the added one": gating(one=0),
    "the steeper sigmoid": {"swiglu_alpha": 1.0},
    "the softmax after top-k": softmax_over_all,
}


@pytest.mark.parametrize("quirk", WITHOUT)
def test_one_device_matches_and_would_not_without_each_quirk(checkpoint, run, quirk):
    checkpoint.assert_differs(run, WITHOUT[quirk])


@pytest.mark.slow
def test_mxfp4_with_an_adapter_matches_on_shards_that_divide_nothing(tmp_path):
    sharding = ShardingSpec(mesh=MeshSpec(tensor=2, expert=3))
    PACKED.write(tmp_path).with_lora().assert_matches(sharding=sharding)


@pytest.mark.slow
def test_bf16_is_within_the_bound_from_a_prefill_mesh_to_a_pipeline(tmp_path):
    sharding = ShardingSpec(prefill=MeshSpec(devices=[0]), decode=MeshSpec(devices=[1, 2], pipeline=2))
    DENSE.write(tmp_path, "bfloat16").assert_matches(sharding=sharding)


@pytest.mark.slow
def test_load_model_matches_and_trains_an_adapter_beside_mxfp4(tmp_path):
    PACKED.write(tmp_path, "bfloat16").with_lora().assert_load_model_matches(differentiate=True)


@pytest.mark.slow
@pytest.mark.optimized
def test_with_mxfp4_a_request_always_has_the_same_bits_and_is_within_the_bound(tmp_path):
    checkpoint = PACKED.write(tmp_path, "bfloat16")
    checkpoint.assert_close(checkpoint.assert_repeatable(num_speculative_tokens=1))


def test_the_defaults_are_those_of_transformers():
    from transformers import GptOssConfig

    sizes = {"model_type": "gpt_oss", "hidden_size": 64, "intermediate_size": 32, "vocab_size": 320}
    sizes |= {"num_hidden_layers": 3, "num_attention_heads": 16}
    assert read_config(sizes) == read_config(GptOssConfig.from_dict(dict(sizes)).to_dict())


def test_120b_fits_an_h100(tmp_path):
    sizes = {"vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36}
    config = sizes | {"model_type": "gpt_oss", "num_attention_heads": 64, "quantization_config": MXFP4}
    write_json(tmp_path / "config.json", config)
    planned = plan(EngineConfig(tmp_path), Hardware.parse("1xH100"))
    assert planned["fits"] and 59 < planned["weights_gib"] <= 62


def test_a_sliding_layer_needs_a_window():
    with pytest.raises(CheckpointError, match="sliding_window is missing"):
        read_config(TINY | CONFIG | {"sliding_window": None})
