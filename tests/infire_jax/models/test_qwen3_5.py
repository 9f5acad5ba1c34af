"""Tiny checkpoints of Qwen3.5 and its mixture against transformers."""

import dataclasses
import json
import logging

import numpy as np
import pytest

from infire_jax import LLM, MeshSpec, ShardingSpec
from infire_jax.errors import CheckpointError
from infire_jax.models import Decoder, read_config
from infire_jax.models.projections import projections
from infire_sharding import Partition
from tests.families import Family, filling, setting
from tests.quantised import fp8_config, is_projection, to_fp8
from tests.qwen3_5 import EXPERTS, TEXT, write_qwen3_5
from tests.reference import BOUND, errors, random_prompts

pytestmark = pytest.mark.transformers


def adjust(name, value):
    """Some heads remember the whole prompt, and others a few tokens."""
    return np.linspace(-5, 0, len(value)) + value if name.endswith("A_log") else value


def quantise(tensors):
    """As in Qwen's own FP8 checkpoints, two small projections of DeltaNet stay as they are."""
    small = ("in_proj_a.weight", "in_proj_b.weight")
    return to_fp8(tensors, (32, 32), lambda name: is_projection(name) and not name.endswith(small))


TWO_LAYERS = TEXT | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
SPARSE = Family(TWO_LAYERS | EXPERTS | {"model_type": "qwen3_5_moe_text"}, adjust=adjust)
SPARSE_FP8 = dataclasses.replace(
    SPARSE, wrapper={"model_type": "qwen3_5_moe"}, quantization=fp8_config((32, 32)), quantise=quantise
)
DENSE = Family(TWO_LAYERS | {"model_type": "qwen3_5_text", "tie_word_embeddings": True}, adjust=adjust)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return SPARSE.write(tmp_path_factory.mktemp("qwen3_5"))


@pytest.fixture(scope="module")
def run(checkpoint):
    return checkpoint.assert_matches()


def changing(kind, change):
    def apply(model):
        tensors = [tensor for name, tensor in model.state_dict().items() if name.endswith(kind)]
        assert tensors
        for tensor in tensors:
            tensor.copy_(change(tensor))

    return apply


def gate_before_norm(model):
    norm = model.model.layers[0].linear_attn.norm
    norm.forward = lambda x, gate: (
        norm.weight * (y := x * gate * gate.sigmoid()) / y.square().mean(-1, True).sqrt()
    )


def softmax_over_all(model):
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(
            lambda _, inputs, outputs: (outputs[0], outputs[0].softmax(-1).gather(1, outputs[2]), outputs[2])
        )


NORMS = ("input_layernorm", "post_attention_layernorm", "model.norm", "q_norm", "k_norm")
WITHOUT = {
    **{f"one added in {name}": changing(f"{name}.weight", lambda it: it - 1) for name in NORMS},
    "nothing added in DeltaNet's norm": changing("linear_attn.norm.weight", lambda it: it + 1),
    "that norm's epsilon": setting("linear_attn.norm", variance_epsilon=1e-3),
    "that norm before its gate": gate_before_norm,
    "the order of the taps": changing("conv1d.weight", lambda it: it.flip(-1)),
    "the oldest tap": changing("conv1d.weight", lambda it: it * it.new_tensor([0, 1, 1, 1])),
    "SiLU after the convolution": setting("linear_attn", activation=None),
    "long memories": changing("A_log", lambda it: it.clamp(min=-2)),
    "dt_bias": filling("dt_bias", 0),
    "a token's own decay": filling("in_proj_a.weight", 0),
    "a token's own beta": filling("in_proj_b.weight", 0),
    "attention's gate": changing(
        "q_proj.weight", lambda it: it * it.new_tensor([1, 0]).repeat_interleave(32).repeat(4)[:, None]
    ),
    "partial RoPE": {"rope_parameters": TEXT["rope_parameters"] | {"partial_rotary_factor": 0.5}},
    "the shared expert's gate": filling("shared_expert_gate.weight", 0),
    "normalised routing weights": softmax_over_all,
}


@pytest.mark.parametrize("quirk", WITHOUT)
def test_one_device_matches_and_would_not_without_each_quirk(checkpoint, run, quirk):
    checkpoint.assert_differs(run, WITHOUT[quirk])


RULE_WITHOUT = {
    "unit keys": lambda q, k, v, options: (q, k / 4, v, options | {"use_qk_l2norm_in_kernel": False}),
    "adjacent value heads to a key": lambda q, k, v, options: (q.tile(3, 1), k.tile(3, 1), v, options),
}


@pytest.mark.parametrize("quirk", RULE_WITHOUT)
def test_the_delta_rule_would_not_match_without_each_quirk(checkpoint, run, quirk, monkeypatch):
    from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as theirs

    def changed(*heads, rule=theirs.torch_chunk_gated_delta_rule, **options):
        *heads, options = RULE_WITHOUT[quirk](*heads, options)
        return rule(*heads, **options)

    monkeypatch.setattr(theirs, "torch_chunk_gated_delta_rule", changed)
    checkpoint.assert_differs(run, {})


@pytest.mark.slow
def test_fp8_with_an_adapter_matches_on_more_devices_than_key_heads(tmp_path):
    sharding = ShardingSpec(mesh=MeshSpec(tensor=2, expert=2))
    SPARSE_FP8.write(tmp_path).with_lora().assert_matches(sharding=sharding)


@pytest.mark.slow
def test_the_published_form_in_bf16_is_within_the_bound_on_a_pipeline_of_shards(tmp_path, caplog):
    sharding = ShardingSpec(mesh=MeshSpec(tensor=2, pipeline=2))
    with LLM(write_qwen3_5(tmp_path), sharding=sharding, max_num_seqs=2, max_num_batched_tokens=16) as llm:
        found = errors(llm, tmp_path, random_prompts(70, 9), 40)
    assert all(ours <= BOUND * theirs for ours, theirs in found.values()), found
    warnings = [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
    assert [each for each in warnings if "no use" in each or "slow path" in each] == []


@pytest.mark.slow
def test_load_model_matches_on_shards_and_trains_an_adapter(tmp_path):
    DENSE.write(tmp_path).with_lora().assert_load_model_matches(
        70, differentiate=True, tensor_parallel_size=2
    )


def test_an_adapter_reaches_every_linear_layer_that_transformers_has(tmp_path):
    import torch

    checkpoint = DENSE.write(tmp_path)
    linear = {name for name, each in checkpoint.theirs().named_modules() if isinstance(each, torch.nn.Linear)}
    config = read_config(json.loads((checkpoint.published / "config.json").read_text()))
    assert set(projections(Decoder(config, Partition()))) == linear - {"lm_head"}


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_the_defaults_are_those_of_transformers(family):
    from transformers import AutoConfig

    sizes = {"model_type": family, "hidden_size": 64, "intermediate_size": 32, "vocab_size": 320}
    sizes |= {"num_hidden_layers": 5, "num_attention_heads": 16}
    assert read_config(sizes) == read_config(AutoConfig.for_model(**sizes).to_dict())


@pytest.mark.parametrize(
    "change",
    [
        {"attn_output_gate": False},
        {"output_gate_type": "sigmoid"},
        {"layer_types": ["linear_attention", "sliding_attention"]},
        {"linear_num_key_heads": 4},
        {"linear_conv_kernel_dim": 1},
        {"norm_topk_prob": False},
        {"mlp_only_layers": [0]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(change):
    with pytest.raises(CheckpointError, match=next(iter(change))):
        read_config(SPARSE.config | change)
