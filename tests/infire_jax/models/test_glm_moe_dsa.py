"""Tiny GLM-5 checkpoints against transformers, at up to five times the indexer's top-k."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from infire_jax import MeshSpec, ShardingSpec, load_model
from infire_jax.errors import CheckpointError
from infire_jax.models import read_config
from tests.families import EXACT, TINY, Family, filling, setting
from tests.quantised import fp8_config, to_fp8
from tests.reference import random_prompts

pytestmark = pytest.mark.transformers

CONFIG = {
    "model_type": "glm_moe_dsa",
    "architectures": ["GlmMoeDsaForCausalLM"],
    "num_hidden_layers": 4,
    "indexer_types": ["full", "full", "shared", "shared"],  # so two stages cannot be cut in the middle
    "mlp_layer_types": ["dense", "dense", "sparse", "sparse"],
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 96,  # as published, a head of kv_b_proj is three and a half blocks of FP8
    "v_head_dim": 128,
    "qk_rope_head_dim": 8,
    "index_n_heads": 24,  # with few, many scores are zero, and torch has no rule for ties
    "index_head_dim": 24,
    "index_topk": 22,
    "rms_norm_eps": 0.01,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}
BLOCK = (64, 64)


def quantised(name):
    return (
        name.endswith(("_proj.weight", "mqa.weight", "wk.weight", "wq_b.weight"))
        and "weights_proj" not in name
    )


# Small index keys, so that the epsilon of their norm counts.
DENSE = Family(CONFIG, adjust=lambda name, value: value / 100 if name.endswith("wk.weight") else value)
FP8 = dataclasses.replace(
    DENSE,
    config=CONFIG
    | {"num_hidden_layers": 2, "indexer_types": ["full", "shared"], "mlp_layer_types": ["dense", "sparse"]},
    quantization=fp8_config(BLOCK, modules_to_not_convert=["model.layers.0.self_attn.indexers_proj"]),
    quantise=functools.partial(to_fp8, block=BLOCK, chosen=quantised),
)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return DENSE.write(tmp_path_factory.mktemp("glm"))


@pytest.fixture(scope="module")
def run(checkpoint):
    return checkpoint.assert_matches()


def indexers(model):
    return [layer.self_attn.indexer for layer in model.model.layers[:2]]


def with_the_first_choice(model):
    first, chosen = indexers(model)[0], []
    first.register_forward_hook(lambda _, inputs, output: chosen.append(output))
    model.model.layers[2].self_attn.register_forward_pre_hook(
        lambda _, inputs, named: (inputs, named | {"prev_topk_indices": chosen[-1]}), with_kwargs=True
    )


def reordered(order):
    """Each index head's numbers in another order, which changes only what RoPE does to them."""

    def change(model):
        for each in indexers(model):
            each.wq_b.weight.data = each.wq_b.weight.data.unflatten(0, (-1, 24))[:, order].flatten(0, 1)
            for tensor in (each.wk.weight, each.k_norm.weight, each.k_norm.bias):
                tensor.data = tensor.data[order]

    return change


def uncentred(model):
    import torch

    def norm(own, x):
        return torch.nn.functional.rms_norm(x, [24], own.weight, own.eps) + own.bias

    for each in indexers(model):
        each.k_norm.forward = functools.partial(norm, each.k_norm)


def with_positive_weights(model):
    for each in indexers(model):
        each.weights_proj.register_forward_hook(lambda _, inputs, output: output.abs())


WITHOUT = {
    "sparsity": {"index_topk": 512},
    "the exact top-k": {"index_topk": 23},
    "the last full layer's choice": with_the_first_choice,
    "the ReLU": setting("indexer", softmax_scale=-1.0),
    "weights of either sign": with_positive_weights,
    "RoPE on the start of an index head": reordered([*range(16, 24), *range(16)]),
    "interleaved RoPE in the indexer": reordered([0, 4, 1, 5, 2, 6, 3, 7, *range(8, 24)]),
    "the keys' mean": uncentred,
    "the keys' bias": filling("k_norm.bias", 0),
    "the keys' gain": filling("k_norm.weight", 1),
    "the keys' own epsilon": setting("k_norm", eps=0.01),
    "the latents' own epsilon": setting("a_layernorm", variance_epsilon=0.01),
    "the queries' norm": filling("q_a_layernorm.weight", 1),
    "the router's bias": filling("e_score_correction_bias", 0),
}


@pytest.mark.parametrize("quirk", WITHOUT)
def test_one_device_matches_and_would_not_without_each_quirk(checkpoint, run, quirk):
    checkpoint.assert_differs(run, WITHOUT[quirk])


@pytest.mark.slow
def test_fp8_with_an_adapter_matches_on_shards_that_divide_nothing(tmp_path):
    sharding = ShardingSpec(mesh=MeshSpec(tensor=3, expert=2))
    FP8.write(tmp_path).with_lora().assert_matches(sharding=sharding)


@pytest.mark.slow
def test_index_keys_go_from_a_prefill_mesh_to_a_pipeline_that_keeps_shared_layers_with_their_indexer(
    checkpoint,
):
    sharding = ShardingSpec(
        prefill=MeshSpec(devices=[0, 1], tensor=2), decode=MeshSpec(devices=[2, 3], pipeline=2)
    )
    checkpoint.assert_matches(sharding=sharding)


@pytest.mark.slow
@pytest.mark.optimized
def test_in_bf16_from_fp8_a_request_always_has_the_same_bits_and_is_within_the_bound(tmp_path):
    checkpoint = FP8.write(tmp_path, "bfloat16")
    checkpoint.assert_close(checkpoint.assert_repeatable())


@pytest.mark.slow
def test_load_model_has_the_logits_and_gradients_of_transformers_in_packed_rows(checkpoint):
    import torch

    first, second = random_prompts(45, 30)
    ids, mask = np.zeros((2, 2, 80), np.int32)
    ids[0, 3:78], mask[0, 3:78] = [*first, *second], [1] * 45 + [2] * 30
    ids[1, :30], mask[1, :30] = second, 1
    model, theirs = load_model(checkpoint.published, tensor_parallel_size=2), checkpoint.theirs()

    def loss(embedded):
        logits = model(embedded, mask).logits
        return (logits[..., 7] * (mask > 0)).sum(), logits

    gradient, logits = map(np.asarray, jax.grad(loss, has_aux=True)(model.embed(ids)))
    for place in (np.s_[0, 3:48], np.s_[0, 48:78], np.s_[1, :30]):
        embedded = theirs.model.embed_tokens(torch.tensor(ids[place][None])).detach().requires_grad_()
        expected = theirs(inputs_embeds=embedded).logits[0]
        expected[:, 7].sum().backward()
        assert np.abs(logits[place] - expected.detach().numpy()).mean() < EXACT
        assert np.abs(gradient[place] - embedded.grad[0].numpy()).mean() < EXACT * embedded.grad.abs().mean()


SIZES = {"model_type": "glm_moe_dsa", "hidden_size": 64, "intermediate_size": 32, "vocab_size": 320}
SIZES |= {"num_hidden_layers": 8, "num_attention_heads": 4}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"index_topk_freq": 4, "index_skip_topk_offset": 3, "first_k_dense_replace": 1},
        {"index_topk_freq": 3, "num_experts": 16},
        {"index_topk_freq": 3, "index_topk_pattern": "FSSFFSFS"},
    ],
)
def test_the_defaults_and_the_spellings_are_those_of_transformers(settings):
    from transformers import GlmMoeDsaConfig

    theirs = GlmMoeDsaConfig.from_dict(SIZES | settings).to_dict()
    assert read_config(SIZES | settings) == read_config(
        {key: theirs[key] for key in theirs if key != "num_experts"}
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"indexer_types": ["shared", "full", "full", "full"]},
        {"indexer_types": ["full", "none", "full", "full"]},
        {"index_topk_pattern": "FS", "indexer_types": None},
        {"index_skip_topk_offset": 0, "index_topk_freq": 2, "indexer_types": None},
        {"mlp_layer_types": ["sparse", "dense", "sparse", "sparse"]},
        {"layer_types": ["full_attention"] * 4},
        {"indexer_rope_interleave": False},
        {"rope_interleave": False},
        {"q_lora_rank": None},
        {"index_head_dim": 4},
        {"index_topk": 0},
    ],
)
def test_a_setting_that_cannot_run_is_refused_by_name(settings):
    with pytest.raises(CheckpointError, match=f": {next(iter(settings))} is"):
        read_config(TINY | CONFIG | settings)
