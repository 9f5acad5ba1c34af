"""Tiny checkpoints of the mixture-of-experts families against transformers.

In BF16 a rounding now and then sends a token to another expert, on either side, and a few such tokens are
most of a tiny model's error. So the arithmetic is checked in float32, where none does.
"""

import dataclasses
import json

import numpy as np
import pytest

from infire_jax import LLM, MeshSpec, SamplingParams, ShardingSpec
from infire_jax.checkpoint import open_tensors
from infire_jax.loading import TextTensors, check_tensors
from infire_jax.models import Decoder, read_config
from infire_sharding import Partition
from tests.checkpoints import edit_json
from tests.fusing import fusing
from tests.mixtures import write_mixture
from tests.reference import BOUND, logprobs, random_prompts

pytestmark = pytest.mark.transformers

EXACT = 5e-5  # the mean error of float32
PARAMS = SamplingParams(max_tokens=40, temperature=1, seed=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
FLOAT32 = {  # INT4 is multiplied in BF16, so it has tests of its own
    "qwen3_moe": {},
    "granitemoe": {},
    "llama4_text": {},
    "kimi_k2": {"quantization_config": None},
    "deepseek_v3": {},
}


@dataclasses.dataclass
class Run:
    """What Infire makes of a published checkpoint, and the same model as transformers loads it."""

    reference: str
    ids: tuple[int, ...]
    scores: np.ndarray
    prompt: int

    def errors(self, scores=None):
        """In prefill and in decode."""
        exact = logprobs(self.reference, self.ids, "float32")
        return np.split(np.abs((self.scores if scores is None else scores) - exact), [self.prompt])


def run(folder, family, dtype="float32", mesh=None, length=70, **settings):
    model = write_mixture(folder / "published", family, dtype, **settings)
    reference = write_mixture(folder / "text", family, dtype, published=False, **settings)
    (prompt,) = random_prompts(length)
    sharding = ShardingSpec(mesh=MeshSpec(**mesh or {}))
    with LLM(model, sharding=sharding, max_num_seqs=1, max_num_batched_tokens=16) as llm:
        (result,) = llm.generate([prompt], PARAMS)
    scores = np.array(result.prompt_logprobs[1:] + result.logprobs)
    return Run(str(reference), (*prompt, *result.token_ids), scores, length)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    class Runs(dict):
        def __missing__(self, family):
            return self.setdefault(family, run(tmp_path_factory.mktemp(family), family, **FLOAT32[family]))

    return Runs()


@pytest.mark.parametrize("family", FLOAT32)
def test_one_device_gives_what_transformers_does(runs, family):
    assert max(errors.mean() for errors in runs[family].errors()) < EXACT


@pytest.mark.parametrize(
    ("family", "mesh", "settings"),
    [
        (
            "qwen3_moe",
            {"expert": 3},
            {"norm_topk_prob": True, "decoder_sparse_step": 2, "mlp_only_layers": []},
        ),
        (
            "granitemoe",
            {"tensor": 3, "expert": 2},
            {"tie_word_embeddings": True, "embedding_multiplier": 0.5},
        ),
        (
            "llama4_text",
            {"pipeline": 2, "tensor": 2, "expert": 2, "stage_layers": [3, 1]},
            {"attention_chunk_size": 21, "interleave_moe_layer_step": 2, "num_experts_per_tok": 2},
        ),
        (
            "deepseek_v3",
            {"tensor": 3},
            {"q_lora_rank": None, "rope_interleave": False, "n_shared_experts": 2},
        ),
    ],
)
def test_so_do_shards_that_divide_nothing_with_the_other_settings(tmp_path, family, mesh, settings):
    assert max(errors.mean() for errors in run(tmp_path, family, mesh=mesh, **settings).errors()) < EXACT


@pytest.mark.parametrize(
    ("family", "mesh"), [("llama4_text", {}), ("kimi_k2", {"pipeline": 2, "tensor": 2, "expert": 2})]
)
def test_compressed_bf16_and_int4_are_as_close_to_float32_as_transformers_is(tmp_path, family, mesh):
    """By the median, which a token that changed its expert does not move."""
    ours = run(tmp_path, family, "bfloat16", mesh, length=150)
    theirs = ours.errors(logprobs(ours.reference, ours.ids, "bfloat16"))
    for our_errors, their_errors in zip(ours.errors(), theirs, strict=True):
        assert np.median(our_errors) <= BOUND * np.median(their_errors)


def of_modules(kind, **changes):
    def change(model):
        modules = [module for name, module in model.named_modules() if name.endswith(kind)]
        assert modules and all(hasattr(modules[0], name) for name in changes)
        for module in modules:
            vars(module).update(changes)

    return change


def weigh_outputs(model):
    for layer in model.model.layers:
        moe = layer.feed_forward

        def forward(x, moe=moe):
            x = x.reshape(-1, x.shape[-1])
            scores, logits = moe.router(x)
            outs = moe.experts(x.repeat(scores.shape[1], 1)).reshape(scores.shape[1], *x.shape)
            return moe.shared_expert(x) + (outs * scores.T[..., None]).sum(0), logits

        moe.forward = forward


def rotate_halves(model):
    """Puts each head's halves where adjacent pairs are turned."""
    for layer in model.model.layers:
        for weight in (layer.self_attn.q_proj.weight, layer.self_attn.k_proj.weight):
            weight.data = (
                weight.data.reshape(-1, 2, 16, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
            )


def norm_everywhere(model):
    model.model.layers[3].self_attn.qk_norm = model.model.layers[0].self_attn.qk_norm


def slide(model):
    from transformers.masking_utils import create_sliding_window_causal_mask
    from transformers.models.llama4 import modeling_llama4

    model.config.sliding_window = model.config.attention_chunk_size
    return modeling_llama4, "create_chunked_causal_mask", create_sliding_window_causal_mask


def unbias(model):
    model.model.layers[1].mlp.gate.e_score_correction_bias.zero_()


def weigh_with_bias(model):
    gate = model.model.layers[1].mlp.gate

    def biased(_, inputs, outputs):
        logits, _, chosen = outputs
        weights = (logits.sigmoid() + gate.e_score_correction_bias).gather(1, chosen)
        return logits, weights / weights.sum(-1, keepdim=True) * gate.routed_scaling_factor, chosen

    gate.register_forward_hook(biased)


def softmax_before_top_k(model):
    for layer in model.model.layers:
        layer.block_sparse_moe.router.register_forward_hook(
            lambda _, inputs, outputs: (outputs[0], outputs[0].softmax(-1).gather(1, outputs[2]), outputs[2])
        )


def unlearned_norm(model):
    model.model.layers[0].self_attn.q_norm.weight.data.fill_(1)


# Each is transformers without one quirk: other settings in config.json, or a change to the loaded model.
WITHOUT = {
    "llama4_text": {
        "layers without RoPE": {
            "no_rope_layers": [1] * 4,
            "layer_types": ["chunked_attention"] * 3 + ["full_attention"],
        },
        "global layers": {"layer_types": ["chunked_attention"] * 4},
        "chunks": {"attention_chunk_size": 512},
        "chunks that do not slide": slide,
        "adjacent pairs": rotate_halves,
        "llama3 scaling": {"rope_scaling": None},
        "the QK norm": {"use_qk_norm": False},
        "the QK norm on RoPE layers alone": norm_everywhere,
        "the temperature": {"attn_temperature_tuning": False},
        "the weighted input": weigh_outputs,
    },
    "kimi_k2": {
        "interleaved RoPE": {"rope_interleave": False},
        "the query latent's epsilon": of_modules("q_a_layernorm", variance_epsilon=1e-5),
        "the KV latent's epsilon": of_modules("kv_a_layernorm", variance_epsilon=1e-5),
        "YaRN": {"rope_scaling": None},
        "YaRN's softmax scale": of_modules("self_attn", scaling=48**-0.5),
        "the bias": unbias,
        "the bias in the choice alone": weigh_with_bias,
        "normalised scores": {"norm_topk_prob": False},
        "the routed scale": {"routed_scaling_factor": 1.0},
    },
    "deepseek_v3": {"groups of experts": {"topk_group": 4}},
    "granitemoe": {
        **{name: {name: 1.0} for name in ("embedding_multiplier", "residual_multiplier", "logits_scaling")},
        "attention_multiplier": {"attention_multiplier": 32**-0.5},
        "the softmax after top-k": softmax_before_top_k,
    },
    "qwen3_moe": {
        "scores left unnormalised": {"norm_topk_prob": True},
        "the learned QK norm": unlearned_norm,
    },
}


@pytest.mark.parametrize(
    ("family", "quirk"), [(family, name) for family in WITHOUT for name in WITHOUT[family]]
)
def test_the_comparison_would_fail_without_each_quirk(runs, tmp_path, monkeypatch, family, quirk):
    import torch
    import transformers

    change, ours = WITHOUT[family][quirk], runs[family]
    write_mixture(tmp_path, family, "float32", published=False, **FLOAT32[family])
    if isinstance(change, dict):
        edit_json(tmp_path / "config.json", **change)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    if callable(change) and (patch := change(model)):
        monkeypatch.setattr(*patch)
    with torch.no_grad():
        logits = model(torch.tensor([ours.ids]), use_cache=False).logits[0, :-1]
    without = logits.log_softmax(-1)[range(len(logits)), ours.ids[1:]].numpy()
    assert np.abs(ours.scores - without).mean() > 20 * EXACT


def test_the_published_names_are_those_that_transformers_loads(tmp_path):
    """The other tests give it the language model alone."""
    import transformers

    for family, kind in (("llama4_text", "Llama4"), ("kimi_k2", "Kimi_K25")):
        folder = write_mixture(tmp_path / family, family, **FLOAT32[family])
        vision = {
            "hidden_size": 16,
            "intermediate_size": 64,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
        }
        edit_json(folder / "config.json", vision_config=vision, tie_word_embeddings=False)
        whole = getattr(transformers, f"{kind}ForConditionalGeneration")
        model, info = whole.from_pretrained(folder, output_loading_info=True, ignore_mismatched_sizes=True)
        lost = [
            *info["missing_keys"],
            *info["unexpected_keys"],
            *(key for key, *_ in info["mismatched_keys"]),
        ]
        assert [name for name in lost if "language_model" in name or "lm_head" in name] == []

        model.save_pretrained(folder / "saved")
        saved = TextTensors(open_tensors(folder / "saved"))
        check_tensors(
            Decoder(read_config(json.loads((folder / "saved/config.json").read_text())), Partition()), saved
        )
        saved.close()


@pytest.mark.parametrize(
    ("family", "mesh"), [("granitemoe", {}), ("deepseek_v3", {"tensor": 2, "expert": 2})]
)
def test_the_path_of_the_fused_kernels_keeps_the_gain_and_the_shared_experts(tmp_path, family, mesh):
    with fusing():
        found = run(tmp_path, family, mesh=mesh)
    assert all(errors.mean() < EXACT for errors in found.errors())
