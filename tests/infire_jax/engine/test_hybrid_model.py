"""A family that only this file knows: two head shapes and RoPEs, a window, a shared cache and a state."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from infire_jax import LLM, ConfigError, MeshSpec, SamplingParams, ShardingSpec, models
from infire_jax.contracts.cache_spec import CacheSpec
from infire_jax.contracts.kv_transfer import KVBlock, PrefillJob
from infire_jax.engine.config import EngineConfig
from infire_jax.kernels.state_pool import read_heads, write_heads
from infire_jax.layers.attention.layer import Attention, AttentionConfig
from infire_jax.layers.linear import Linear
from infire_jax.layers.mlp import SwiGLU
from infire_jax.layers.rope import Rope
from infire_jax.layers.state_cache import StatePart
from infire_jax.models.decoder import ModelConfig, read_decoder
from infire_jax.planner.hardware import Hardware
from infire_jax.planner.plan import plan
from infire_serve.worker.packing import BlockPacker
from infire_sharding import Partition
from tests.checkpoints import base_config, write_files
from tests.reference import random_prompts

HIDDEN, DECAY, WINDOW = 128, 0.97, 20
WIDE, NARROW = AttentionConfig(4, 2, 32), AttentionConfig(2, 1, 16, window=WINDOW)
LAYERS = ["narrow", "wide", "borrowing", "recurrent", "narrow"]  # the best cut by size would be at 2 or 3
PROMPTS = random_prompts(150, 70, 33)


def frequencies(attention):
    return (10000.0 if attention is WIDE else 100.0) ** -np.arange(0, 1, 2 / attention.head_dim)


class Recurrent(nnx.Module):
    cache_spec = CacheSpec(state=True)
    input_dtype = np.dtype(np.float32)

    def __init__(self, name, hidden, partition):
        heads, _ = partition.grouped("heads", 4, 1, 32)
        self.state_parts = (StatePart(heads, 32),)
        self.into = Linear({f"{name}.in_proj": heads}, hidden)
        self.out = Linear({f"{name}.o_proj": hidden}, heads)

    def __call__(self, x, rotate, cache):
        inputs, starts, tokens = (
            self.into(x)[0].reshape(len(x), -1, 32),
            cache.states.starts,
            jnp.arange(len(x)),
        )
        owners, before = (starts[1:-1] <= tokens[:, None]).sum(1), cache.read(0, 32)

        def advance(state, token):
            state = DECAY * jnp.where(token == starts[owners[token]], before[owners[token]], state)
            return (state + inputs[token] / 4,) * 2

        states = jnp.where(cache.live[:, None, None], jax.lax.scan(advance, before[0], tokens)[1], 0)
        cache = cache.write(0, states[starts[:-1] + cache.states.kept - 1])
        return self.out.deferred(states.reshape(len(x), -1)), cache


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hybrid(ModelConfig):
    def block(self, layer, partition):
        block = super().block(layer, partition)
        block.rope = Rope(tuple(frequencies(NARROW if LAYERS[layer] == "narrow" else WIDE)))
        return block

    def attention_layer(self, name, layer, partition):
        if LAYERS[layer] == "recurrent":
            return Recurrent(f"{name}.mix", self.hidden, partition)
        found = Attention(
            f"{name}.mix", NARROW if LAYERS[layer] == "narrow" else WIDE, self.hidden, partition
        )
        if LAYERS[layer] == "borrowing":
            found.cache_spec = CacheSpec(source=layer - 1)
        return found

    def feed_forward(self, name, layer, partition):
        return SwiGLU(f"{name}.mlp", self.hidden, partition.axis("mlp", 64))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    config = base_config("hybrid", "float32") | {"num_hidden_layers": len(LAYERS)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(models.FAMILIES, "hybrid", lambda settings: Hybrid(**read_decoder(settings, 32)))
        random, declared = np.random.default_rng(0), models.Decoder(models.read_config(config), Partition())
        tensors = {
            name: random.normal(0, shape[1] ** -0.5, shape) if shape[1:] else np.ones(shape)
            for stored in nnx.to_flat_state(nnx.state(declared)).leaves
            for name, shape in stored.get_value().shapes.items()
        }
        tensors = {name: each.astype(np.float32) for name, each in tensors.items()}
        yield write_files(tmp_path_factory.mktemp("hybrid"), config, tensors, shards=1), tensors


def plain_logprobs(tensors, ids):
    """The model's formula in float64, with no cache: the log-probability of each token but the first."""
    positions = np.arange(len(ids))
    behind = positions[:, None] - positions

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T.astype(np.float64)

    def norm(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    def log_softmax(x):
        return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)

    def rotated(x, attention):
        real, imaginary = np.split(x, 2, axis=-1)
        turned = (real + 1j * imaginary) * np.exp(1j * positions[:, None, None] * frequencies(attention))
        return np.concatenate([turned.real, turned.imag], axis=-1)

    x, keys, values = tensors["model.embed_tokens.weight"][ids].astype(np.float64), None, None
    for layer, kind in enumerate(LAYERS):
        name, attention = f"model.layers.{layer}", NARROW if kind == "narrow" else WIDE
        if kind == "recurrent":
            mixed = np.where(behind >= 0, DECAY**behind, 0) @ linear(norm(x), f"{name}.mix.in_proj") / 4
        else:
            q, k, v = (
                linear(norm(x), f"{name}.mix.{part}_proj").reshape(len(ids), -1, attention.head_dim)
                for part in "qkv"
            )
            if kind != "borrowing":
                keys, values = rotated(k, attention).repeat(2, axis=1), v.repeat(2, axis=1)
            scores = np.einsum("qhd,khd->hqk", rotated(q, attention), keys) / attention.head_dim**0.5
            seen = (behind >= 0) & (behind < (attention.window or len(ids)))
            weights = np.exp(log_softmax(np.where(seen, scores, -np.inf)))
            mixed = np.einsum("hqk,khd->qhd", weights, values).reshape(len(ids), -1)
        x = x + linear(mixed, f"{name}.mix.o_proj")
        gate, up = (linear(norm(x), f"{name}.mlp.{part}_proj") for part in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{name}.mlp.down_proj")
    return log_softmax(linear(norm(x), "lm_head"))[positions[:-1], ids[1:]]


def assert_right(llm, tensors):
    """Returns how many tokens of each prompt came from the prefix cache."""
    results = llm.generate(PROMPTS, SamplingParams(max_tokens=60, ignore_eos=True, temperature=0, logprobs=0))
    for prompt, result in zip(PROMPTS, results, strict=True):
        expected = plain_logprobs(tensors, prompt + result.token_ids)[-60:]
        np.testing.assert_allclose(result.logprobs, expected, atol=1e-4)
    return [result.usage.cached_tokens for result in results]


def test_it_runs_in_chunks_on_two_stages_under_preemption_and_from_the_prefix_cache(checkpoint):
    folder, tensors = checkpoint
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 224, "kv_cache_tokens": 176}
    with LLM(folder, pipeline_parallel_size=2, **sizes) as llm:
        assert [stage.layers for stage in llm.stages()] == [range(3), range(3, 5)]
        assert_right(llm, tensors)
        assert llm._engine.stats().preemptions > 0
        prompt, brief = PROMPTS[0], SamplingParams(max_tokens=1, temperature=0, logprobs=0)
        llm.generate([prompt], brief)
        (again,) = llm.generate([prompt], brief)
        assert again.usage.cached_tokens == 128  # the snapshot lies at least 8 tokens before the end
        assert again.logprobs == pytest.approx(
            plain_logprobs(tensors, prompt + again.token_ids)[-1:], abs=1e-4
        )


def test_its_cache_travels_between_meshes_that_cut_the_heads_differently(checkpoint):
    folder, tensors = checkpoint
    sharding = ShardingSpec(prefill=MeshSpec(devices=[0, 1], tensor=2), decode=MeshSpec(devices=[2]))
    with LLM(folder, sharding=sharding, max_num_seqs=1, max_num_batched_tokens=16) as llm:
        assert_right(llm, tensors)
        packer, job = BlockPacker(llm._engine.kv_layout), PrefillJob("", tuple(PROMPTS[0]), 0)
        blocks = [item for item in llm._engine.prefill(job) if isinstance(item, KVBlock)]
    assert [[layer is not None for layer in block.layers] for block in blocks] == [
        [False, True, False, False],
        [True] * 4,
    ]
    for compress in (False, True):
        arrived = packer.unpack(packer.pack(blocks[1], compress))
        for got, sent in zip(arrived.layers, blocks[1].layers, strict=True):
            np.testing.assert_array_equal(got, np.asarray(sent).view(got.dtype), strict=True)


def test_it_is_planned_from_its_specs(checkpoint):
    planned = plan(
        EngineConfig(checkpoint[0], max_num_seqs=64, pipeline_parallel_size=2), Hardware.parse("2xH100")
    )
    assert planned["fits"] and planned["sharding"]["stage_layers"] == [3, 2]
    # Two tables, a state and a snapshot draw on one array of the wide layer's pages on each stage.
    pages, page_bytes = 64 * (2 * 512 // 16 + 2), 16 * 2 * 2 * 32 * 4
    assert planned["kv_cache_gib"] == round(2 * (pages + 1) * page_bytes / 2**30, 5)


def test_no_stage_begins_between_layers_that_share_a_cache(checkpoint):
    with pytest.raises(ConfigError, match="begin at layer 2"):
        LLM(checkpoint[0], sharding=ShardingSpec(mesh=MeshSpec(pipeline=2, stage_layers=(2, 3))))


@pytest.mark.parametrize("dtype", [jnp.uint16, jnp.uint32])
def test_a_state_keeps_its_bits_whatever_the_pools_dtype(dtype):
    heads, firsts = np.random.default_rng(0).standard_normal((2, 200), np.float32), jnp.array([3, 1])
    pool = write_heads(jnp.zeros((5, 512 // dtype.dtype.itemsize), dtype), firsts, jnp.asarray(heads))
    np.testing.assert_array_equal(read_heads(pool, firsts, 200), heads)
    assert not pool[0].any()
