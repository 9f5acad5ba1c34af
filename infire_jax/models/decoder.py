"""What all decoder-only models share: the embedding, a run of blocks, and the head."""

import abc
import dataclasses
from collections.abc import Sequence

import jax
from flax import nnx
from jaxtyping import Array, Float, Int

from infire_jax.layers.attention.cache import Cache
from infire_jax.layers.attention.layer import Attention
from infire_jax.layers.linear import Vocabulary
from infire_jax.layers.norm import RMSNorm
from infire_jax.layers.rope import Rope, Rotation
from sharding import Axis, Partition


class Block(nnx.Module):
    attention: Attention

    @abc.abstractmethod
    def __call__(
        self, x: Float[Array, "tokens hidden"], rotate: Rotation, cache: Cache
    ) -> tuple[Float[Array, "tokens hidden"], Cache]: ...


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

    @abc.abstractmethod
    def block(self, layer: int, partition: Partition) -> Block: ...


class Decoder(nnx.Module):
    """Some adjacent layers of a model, by default all: it can be cut into stages at any layer boundary."""

    def __init__(self, config: ModelConfig, partition: Partition, layers: range | None = None) -> None:
        layers = range(config.layers) if layers is None else layers
        self.rope, self.vocab = config.rope, partition.axis("vocab", config.vocab_size)
        self.first, self.last = layers.start == 0, layers.stop == config.layers
        self.hidden = hidden = Axis(config.hidden_size)
        shared = self.first and config.head_name == config.embedding_name
        self.embedding = Vocabulary(config.embedding_name, self.vocab, hidden) if self.first else None
        self.blocks = nnx.List([config.block(layer, partition) for layer in layers])
        self.norm = RMSNorm("model.norm", config.hidden_size, config.norm_epsilon) if self.last else None
        self.head = Vocabulary(config.head_name, self.vocab, hidden) if self.last and not shared else None

    def __call__(
        self,
        x: Int[Array, " tokens"] | Float[Array, "tokens hidden"],
        positions: Int[Array, " tokens"],
        caches: Sequence[Cache],
    ) -> tuple[Float[Array, "tokens hidden"], list[Cache]]:
        """From token ids, or from the hidden states of the stage before, to this stage's hidden states."""
        if self.embedding is not None:
            x = self.embedding.embed(x)
        rotate, updated = self.rope.at(positions), []
        for block, cache in zip(self.blocks, caches, strict=True):
            x, cache = run_block(block, x, rotate, cache)
            updated.append(cache)
        return x, updated

    def logits(self, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens local_vocab"]:
        head = self.embedding if self.head is None else self.head
        assert self.norm is not None and head is not None, "only the last stage has logits"
        return head.logits(self.norm(x))


@jax.jit
def run_block(block: Block, x: Array, rotate: Rotation, cache: Cache) -> tuple[Array, Cache]:
    """Jitted so that equal blocks are traced once. XLA inlines it."""
    return block(x, rotate, cache)
