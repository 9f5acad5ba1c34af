"""Gemma 4's language model.

Most layers have a sliding window. The others have wider heads and a RoPE of their own. A layer's output is
normalised before it is added, and a block's is scaled. The large model has experts beside each dense
layer. The small ones give each layer an embedding of its own, and their later layers keep no keys or values.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from infire_jax.kernels.repeatable import scaled, settled
from infire_jax.layers.attention.layer import AttentionConfig
from infire_jax.layers.layer_inputs import LAYER_INPUT
from infire_jax.layers.linear import Linear
from infire_jax.layers.mixture import Mixture, MixtureConfig
from infire_jax.layers.mlp import SwiGLU, geglu
from infire_jax.layers.norm import normalise
from infire_jax.layers.residual import Residual
from infire_jax.layers.rope import Rope, Rotation
from infire_jax.layers.stored import Stored, experts_together
from infire_jax.models.decoder import Block, read_decoder
from infire_jax.models.llama import LlamaConfig, read_heads
from infire_jax.models.mixture_settings import read_mixture
from infire_jax.models.rope_settings import read_rope
from infire_jax.models.settings import Settings
from infire_sharding import Axis, Partition

SLIDING, FULL = "sliding_attention", "full_attention"
DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
}
ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma4Config(LlamaConfig):
    ropes: tuple[Rope, ...]  # of each layer
    mixture: MixtureConfig | None
    double_wide: bool  # the feed-forward layers of the blocks that keep no keys or values
    mlp_norm_name: str = "pre_feedforward_layernorm"

    def block(self, layer: int, partition: Partition) -> "Gemma4Block":
        return Gemma4Block(self, layer, partition)

    def feed_forward(self, name: str, layer: int, partition: Partition) -> SwiGLU:
        width = self.mlp_size * (2 if self.double_wide and self.attention[layer].source is not None else 1)
        return SwiGLU(f"{name}.mlp", self.hidden, partition.axis("mlp", width), gating=geglu)


class Gemma4Block(Block):
    def __init__(self, config: Gemma4Config, layer: int, partition: Partition) -> None:
        super().__init__(config, layer, partition)
        name, self.rope = f"model.layers.{layer}", config.ropes[layer]
        self.after_attention = config.norm(f"{name}.post_attention_layernorm")
        self.after_mlp = config.norm(f"{name}.post_feedforward_layernorm")
        self.experts = ExpertBranch(name, config, config.mixture, partition) if config.mixture else None
        self.layer_input = LayerInputBranch(name, config) if config.layer_input_size else None
        self.scalar = vector(f"{name}.layer_scalar", 1)

    def __call__(self, stream: Residual, rotate: Rotation, cache: Any) -> tuple[Residual, Any]:
        stream, x = stream.normalised(self.attention_norm, self.attention.input_dtype)
        attended, cache = self.attention(x, rotate, cache)
        stream = stream.plus(stream.norm_of(attended, self.after_attention))
        stream, x = stream.normalised(self.mlp_norm, self.mlp.input_dtype)
        dense = self.mlp(x, cache.live)
        if self.experts is None:
            stream = stream.plus(stream.norm_of(dense, self.after_mlp))
        else:
            both = stream.norm_of(dense, self.experts.after_dense) + self.experts(stream, cache.live)
            stream = stream.plus(settled(self.after_mlp(both)))
        if self.layer_input is not None:
            stream = stream.plus(self.layer_input(stream))
        return stream.holding(settled(stream.total() * values_of(self.scalar))), cache


class ExpertBranch(nnx.Module):
    """The experts beside a dense layer. They and their router each have their own norm of the stream."""

    def __init__(self, name: str, config: Gemma4Config, mixture: MixtureConfig, partition: Partition) -> None:
        sources = experts_together(name, mixture.experts, mixture.width, config.hidden_size)
        self.mixture = Mixture(f"{name}.router.proj", sources, mixture, config.hidden, partition)
        self.router_scale = vector(f"{name}.router.scale", config.hidden_size)
        self.expert_scales = vector(f"{name}.router.per_expert_scale", mixture.experts)
        self.before = config.norm(f"{name}.pre_feedforward_layernorm_2")
        self.after = config.norm(f"{name}.post_feedforward_layernorm_2")
        self.after_dense = config.norm(f"{name}.post_feedforward_layernorm_1")

    def __call__(self, stream: Residual, live: Bool[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        x = stream.total()
        scale = scaled(values_of(self.router_scale), x.shape[-1] ** -0.5)
        routing = self.mixture.router(normalise(x, self.before.epsilon) * scale)
        weights = settled(routing.weights * values_of(self.expert_scales)[routing.chosen])
        return stream.norm_of(
            self.mixture.run(self.before(x), routing._replace(weights=weights), live), self.after
        )


class LayerInputBranch(nnx.Module):
    """Brings a layer's own embedding of the token into the stream, which gates it."""

    def __init__(self, name: str, config: Gemma4Config) -> None:
        size = Axis(config.layer_input_size)
        self.gate = Linear({f"{name}.per_layer_input_gate": size}, config.hidden)
        self.out = Linear({f"{name}.per_layer_projection": config.hidden}, size)
        self.after = config.norm(f"{name}.post_per_layer_input_norm")

    def __call__(self, stream: Residual) -> Float[Array, "tokens hidden"]:
        (gate,) = self.gate(stream.total())
        return stream.norm_of(self.out.deferred(geglu(gate, stream.handed[LAYER_INPUT])), self.after)


def vector(name: str, size: int) -> nnx.Param[Any]:
    return nnx.Param(Stored((name,), (Axis(size),)))


def values_of(parameter: nnx.Param[Any]) -> Float[Array, " size"]:
    return jnp.asarray(parameter.get_value(), jnp.float32)


def read_gemma4(settings: Settings) -> Gemma4Config:
    settings = settings.over(DEFAULTS).filled(rope_parameters=ROPES)
    settings.only("hidden_activation", "gelu_pytorch_tanh")
    settings.only("use_bidirectional_attention", "vision")  # which leaves text causal
    if settings.get("rope_scaling"):
        raise settings.unimplemented("rope_scaling", "give each type of layer its own rope_parameters")
    usual = [SLIDING if (layer + 1) % 6 else FULL for layer in range(settings.count("num_hidden_layers"))]
    kinds = [*settings.by_layer("layer_types", usual, SLIDING, FULL)[:-1], FULL]  # as transformers forces it
    attention = read_attention(settings, kinds)
    head_dims = {kind: each.head_dim for kind, each in zip(kinds, attention, strict=True)}
    ropes = {kind: read_rope(settings, dim, layer_type=kind) for kind, dim in head_dims.items()}
    shared = read_decoder(settings, head_dims[FULL], layer_type=FULL)
    size = settings.count("hidden_size_per_layer_input", 0, least=0)
    if size and settings.count("vocab_size_per_layer_input") != shared["vocab_size"]:
        raise settings.unimplemented("vocab_size_per_layer_input", "it must equal vocab_size")
    cap = "final_logit_softcapping"
    shared["context"] = min(context for _, context in ropes.values())
    return Gemma4Config(
        **shared,
        embedding_gain=shared["hidden_size"] ** 0.5,
        logits_cap=None if settings.get(cap) is None else settings.positive(cap),
        layer_input_size=size,
        attention=attention,
        ropes=tuple(ropes[kind][0] for kind in kinds),
        mlp_size=settings.count("intermediate_size"),
        double_wide=settings.flag("use_double_wide_mlp"),
        mixture=read_experts(settings) if settings.flag("enable_moe_block") else None,
    )


def read_experts(settings: Settings) -> MixtureConfig:
    if (chosen := settings.count("top_k_experts")) > (experts := settings.count("num_experts")):
        raise settings.invalid("top_k_experts", f"at most the {experts} experts")
    settings = settings.changed(num_experts_per_tok=chosen)
    return read_mixture(settings, "num_experts", "moe_intermediate_size", normalised=True, gating=geglu)


def read_attention(settings: Settings, kinds: list[str]) -> tuple[AttentionConfig, ...]:
    """Each layer's attention. One that keeps nothing reads the last layer of its type that does."""
    owners = len(kinds) - settings.count("num_kv_shared_layers", 0, least=0)
    sources = {kind: layer for layer, kind in enumerate(kinds) if layer < owners}
    if set(sources) != set(kinds):
        raise settings.invalid("num_kv_shared_layers", "small enough that a layer of each type keeps keys")
    epsilon, sizes = settings.positive("rms_norm_eps", 1e-6), read_head_sizes(settings, kinds)
    return tuple(
        dataclasses.replace(
            read_heads(settings.changed(**sizes[kind])),
            scale=1.0,
            window=settings.count("sliding_window") if kind == SLIDING else None,
            qk_norm_epsilon=epsilon,
            value_norm_epsilon=epsilon,
            values_from_keys=kind == FULL and settings.flag("attention_k_eq_v"),
            source=None if layer < owners else sources[kind],
        )
        for layer, kind in enumerate(kinds)
    )


def read_head_sizes(settings: Settings, kinds: list[str]) -> dict[str, dict[str, int]]:
    """The settings in which each type of layer differs. transformers saves them as `per_layer_config`."""
    if "per_layer_config" not in settings.values:
        wide = {"head_dim": settings.count("global_head_dim", 512)}
        if settings.flag("attention_k_eq_v") and settings.get("num_global_key_value_heads") is not None:
            wide["num_key_value_heads"] = settings.count("num_global_key_value_heads")
        return {SLIDING: {}, FULL: wide}
    table, by_layer = settings.table("per_layer_config"), {}
    for key in table.values:
        if not key.isdecimal() or int(key) >= len(kinds):
            raise settings.invalid("per_layer_config", f"an object whose keys are layers below {len(kinds)}")
        own = table.table(key)
        if others := sorted(set(own.values) - {"head_dim", "num_key_value_heads"}):
            raise own.unimplemented(others[0], "layers may differ only in head_dim and num_key_value_heads")
        by_layer[int(key)] = {name: own.count(name) for name in own.values}
    sizes = {kind: by_layer.get(layer, {}) for layer, kind in enumerate(kinds)}
    if any(by_layer.get(layer, {}) != sizes[kind] for layer, kind in enumerate(kinds)):
        raise settings.unimplemented("per_layer_config", "the layers of one type must be alike")
    return sizes
