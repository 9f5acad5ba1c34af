"""What all decoder-only models share: the embedding, a run of blocks, and the head."""

import abc
import dataclasses
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Float, Int

from infire_jax.contracts.cache_spec import CacheSpec
from infire_jax.kernels.attention.paged import KVShape
from infire_jax.kernels.repeatable import scaled
from infire_jax.layers.attention.cache import Cache, Caches
from infire_jax.layers.attention.latent_layer import LatentAttention
from infire_jax.layers.attention.layer import Attention
from infire_jax.layers.linear import Vocabulary, backend_of
from infire_jax.layers.mixture import Mixture
from infire_jax.layers.mlp import SwiGLU
from infire_jax.layers.norm import RMSNorm
from infire_jax.layers.residual import Residual
from infire_jax.layers.rope import Rope, Rotation
from infire_jax.models.projections import projections
from infire_jax.models.rope_settings import read_rope
from infire_jax.models.settings import Settings
from infire_sharding import Axis, Partition


class Block(nnx.Module):
    """Attention and then a feed-forward layer, each normalised on its way in and added on its way out."""

    def __init__(self, config: "ModelConfig", layer: int, partition: Partition) -> None:
        name, size, epsilon = f"model.layers.{layer}", config.hidden_size, config.norm_epsilon
        self.attention_norm = RMSNorm(f"{name}.input_layernorm", size, epsilon)
        self.attention = config.attention_layer(name, layer, partition)
        self.mlp_norm = RMSNorm(f"{name}.post_attention_layernorm", size, epsilon)
        self.mlp = config.feed_forward(name, layer, partition)
        self.gain, self.rope = config.residual_gain, config.rope

    def __call__(self, stream: Residual, rotate: Rotation, cache: Cache) -> tuple[Residual, Cache]:
        stream, x = stream.normalised(self.attention_norm, self.attention.input_dtype)
        attended, cache = self.attention(x, rotate, cache)
        stream, x = stream.add(attended, self.gain).normalised(self.mlp_norm, self.mlp.input_dtype)
        return stream.add(self.mlp(x, cache.live), self.gain), cache


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig(abc.ABC):
    architecture: str
    vocab_size: int
    hidden_size: int
    layers: int
    context: int  # the most positions
    norm_epsilon: float
    rope: Rope
    embedding_name: str = "model.embed_tokens"
    head_name: str = "lm_head"  # the embedding's name, where they are tied
    embedding_gain: float = 1.0
    residual_gain: float = 1.0
    logits_gain: float = 1.0
    low_rank: tuple[tuple[str, int, float], ...] = ()  # the projections that have LoRA, with rank and scale

    @property
    def hidden(self) -> Axis:
        return Axis(self.hidden_size)

    def block(self, layer: int, partition: Partition) -> Block:
        """One layer. A family with another order of norms or layers returns a subclass of its own."""
        return Block(self, layer, partition)

    @abc.abstractmethod
    def attention_layer(self, name: str, layer: int, partition: Partition) -> Attention | LatentAttention: ...

    @abc.abstractmethod
    def feed_forward(self, name: str, layer: int, partition: Partition) -> SwiGLU | Mixture: ...


def read_decoder(settings: Settings, rotated: int, interleaved: bool = False) -> dict[str, Any]:
    """The fields of `ModelConfig` that all families spell alike. RoPE turns `rotated` dimensions."""
    settings.only("hidden_act", "silu", "swish")
    rope, context = read_rope(settings, rotated, settings.count("max_position_embeddings"))
    tied = settings.flag("tie_word_embeddings")
    return {
        "architecture": settings.get("model_type"),
        "vocab_size": settings.count("vocab_size"),
        "hidden_size": settings.count("hidden_size"),
        "layers": settings.count("num_hidden_layers"),
        "context": context,
        "norm_epsilon": settings.positive("rms_norm_eps", 1e-6),
        "rope": dataclasses.replace(rope, interleaved=interleaved),
        "head_name": ModelConfig.embedding_name if tied else ModelConfig.head_name,
    }


class Decoder(nnx.Module):
    """Some adjacent layers of a model, by default all: it can be cut into stages at any layer boundary."""

    def __init__(self, config: ModelConfig, partition: Partition, layers: range | None = None) -> None:
        self.layers = layers = range(config.layers) if layers is None else layers
        self.vocab = partition.axis("vocab", config.vocab_size)
        self.first, self.last = layers.start == 0, layers.stop == config.layers
        self.hidden = hidden = config.hidden
        self.embedding_gain, self.logits_gain = config.embedding_gain, config.logits_gain
        shared = self.first and config.head_name == config.embedding_name
        self.embedding = Vocabulary(config.embedding_name, self.vocab, hidden) if self.first else None
        self.blocks = nnx.List([config.block(layer, partition) for layer in layers])
        self.norm = RMSNorm("model.norm", config.hidden_size, config.norm_epsilon) if self.last else None
        self.head = Vocabulary(config.head_name, self.vocab, hidden) if self.last and not shared else None
        own = projections(self) if config.low_rank else {}
        for name, rank, scale in config.low_rank:
            if name in own:
                own[name].declare(name, rank, scale)

    @property
    def output(self) -> Vocabulary | None:
        """The head, or the embedding where it serves as both."""
        return self.embedding if self.head is None else self.head

    @property
    def cache_specs(self) -> list[CacheSpec]:
        """What each layer keeps of a sequence."""
        return [block.attention.cache_spec for block in self.blocks]

    @property
    def kv_shapes(self) -> tuple[KVShape, ...]:
        """The distinct shapes of keys and values, once the weights' dtypes are known."""
        layers = (block.attention for block in self.blocks)
        return tuple(dict.fromkeys(layer.kv_shape for layer in layers if not layer.cache_spec.state))

    def __call__(
        self,
        x: Int[Array, " tokens"] | Float[Array, "tokens hidden"],
        positions: Int[Array, " tokens"],
        caches: Caches,
    ) -> Float[Array, "tokens hidden"]:
        """This stage's hidden states, from token ids or from those of the stage before."""
        if self.embedding is not None:
            x = scaled(self.embedding.embed(x), self.embedding_gain)
        rotations = {rope: rope.at(positions) for rope in dict.fromkeys(block.rope for block in self.blocks)}
        stream = Residual(x, backend_of(self.blocks[0]))
        for place, block in enumerate(self.blocks):
            stream, caches[place] = run_block(block, stream, rotations[block.rope], caches[place])
        return stream.total()

    def logits(self, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens local_vocab"]:
        assert self.norm is not None and self.output is not None, "only the last stage has logits"
        return scaled(self.output.logits(self.norm(x)), self.logits_gain)


@jax.jit
def run_block(block: Block, stream: Residual, rotate: Rotation, cache: Any) -> tuple[Residual, Any]:
    """Apply a block. It is jitted so that equal blocks are traced once, and XLA inlines it."""
    return block(stream, rotate, cache)
