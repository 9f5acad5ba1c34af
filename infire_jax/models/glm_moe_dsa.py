"""GLM-5, which is DeepSeek-V3 with sparse attention.

In a `full` layer an indexer chooses the tokens that each query attends to. A `shared` layer has no indexer,
and reuses the choice of the last `full` one.
"""

import dataclasses
from typing import Any

from jaxtyping import Array, Float

from infire_jax.layers.attention.sparse_layer import IndexerConfig, SparseLatentAttention
from infire_jax.layers.linear import Deferred
from infire_jax.layers.residual import Handed
from infire_jax.layers.rope import Rotation
from infire_jax.models.decoder import Block
from infire_jax.models.deepseek import DeepseekConfig, read_deepseek
from infire_jax.models.settings import Settings
from infire_sharding import Partition

DEFAULTS = {
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_group": 1,
    "topk_group": 1,
}
CHOSEN = "chosen tokens"


class GlmBlock(Block):
    def __init__(self, config: "GlmConfig", layer: int, partition: Partition) -> None:
        super().__init__(config, layer, partition)
        self.joined = self.attention.indexer is None

    def mix(
        self, x: Float[Array, "tokens hidden"], rotate: Rotation, cache: Any, handed: Handed
    ) -> tuple[Deferred, Any, Handed]:
        output, cache, chosen = self.attention(x, rotate, cache, handed.get(CHOSEN))
        return output, cache, {CHOSEN: chosen}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GlmConfig(DeepseekConfig):
    indexer: IndexerConfig
    full_layers: frozenset[int]  # those with an indexer

    def block(self, layer: int, partition: Partition) -> GlmBlock:
        return GlmBlock(self, layer, partition)

    def attention_layer(self, name: str, layer: int, partition: Partition) -> Any:
        chooses = layer in self.full_layers
        return SparseLatentAttention(
            f"{name}.self_attn", self.attention, self.indexer, chooses, self.hidden, partition
        )


def read_glm_moe_dsa(settings: Settings) -> GlmConfig:
    settings = settings.over(DEFAULTS)
    for key, implemented in {
        "rope_interleave": True,
        "indexer_rope_interleave": True,
        "mlp_bias": False,
    }.items():
        settings.only(key, implemented)
    layers = settings.count("num_hidden_layers")
    settings.by_layer(
        "layer_types", ["indexed_attention"] * layers, "indexed_attention", "deepseek_sparse_attention"
    )
    respelled = {
        "rope_interleave": True,
        "q_lora_rank": settings.count("q_lora_rank"),  # the indexer needs it, so it cannot be null
        "first_k_dense_replace": _dense_layers(settings, layers),
    }
    if settings.get("num_experts"):
        respelled["n_routed_experts"] = settings.count("num_experts")
    base = read_deepseek(settings.changed(**respelled))
    return GlmConfig(
        **{field.name: getattr(base, field.name) for field in dataclasses.fields(base)},
        indexer=IndexerConfig(
            heads=settings.count("index_n_heads", 32),
            dim=settings.count("index_head_dim", 128, least=base.attention.rope_dim),
            top_k=settings.count("index_topk", 2048),
        ),
        full_layers=_full_layers(settings, layers),
    )


def _dense_layers(settings: Settings, layers: int) -> int:
    first = settings.count("first_k_dense_replace", 3, least=0)
    usual = ["dense" if layer < first else "sparse" for layer in range(layers)]
    kinds = settings.by_layer("mlp_layer_types", usual, "dense", "sparse")
    if kinds != sorted(kinds):
        raise settings.unimplemented("mlp_layer_types", "the dense layers must come first")
    return kinds.count("dense")


def _full_layers(settings: Settings, layers: int) -> frozenset[int]:
    """A list of kinds overrides a pattern such as "FSSF", and that a period."""
    period = max(settings.count("index_topk_freq", 1, least=0), 1)
    offset = settings.count("index_skip_topk_offset", 2, least=0)
    periodic = ["shared" if max(layer - offset + 1, 0) % period else "full" for layer in range(layers)]
    key = "indexer_types" if settings.get("indexer_types") else "index_topk_pattern"
    if key == "index_topk_pattern" and isinstance(pattern := settings.get(key), str):
        spelled = [{"F": "full", "S": "shared"}.get(letter, letter) for letter in pattern]
        settings = settings.changed(index_topk_pattern=spelled)
    kinds = settings.by_layer(key, periodic, "full", "shared")
    if kinds[0] != "full":
        at_fault = key if settings.get(key) else "index_skip_topk_offset"
        raise settings.invalid(at_fault, "such that the first layer has an indexer")
    return frozenset(layer for layer, kind in enumerate(kinds) if kind == "full")
