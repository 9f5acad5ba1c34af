"""GraniteMoe: Llama's attention, a mixture of experts in every layer, and four multipliers."""

import dataclasses

from infire_jax.layers.mixture import Mixture, MixtureConfig
from infire_jax.layers.stored import Together
from infire_jax.models.decoder import read_decoder
from infire_jax.models.llama import LlamaConfig, read_heads
from infire_jax.models.mixture_settings import read_mixture
from infire_jax.models.settings import Settings
from infire_sharding import Partition

DEFAULTS = {"max_position_embeddings": 2048, "num_local_experts": 8, "num_experts_per_tok": 2}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraniteMoeConfig(LlamaConfig):
    mixture: MixtureConfig

    def feed_forward(self, name: str, layer: int, partition: Partition) -> Mixture:
        name, experts, width = f"{name}.block_sparse_moe", self.mixture.experts, self.mixture.width
        gate_up = Together(f"{name}.input_linear.weight", (experts, 2 * width, self.hidden_size))
        down = Together(f"{name}.output_linear.weight", (experts, self.hidden_size, width))
        return Mixture(f"{name}.router.layer", (gate_up, down), self.mixture, self.hidden, partition)


def read_granite_moe(settings: Settings) -> GraniteMoeConfig:
    settings = settings.over(DEFAULTS)
    attention = dataclasses.replace(read_heads(settings), scale=settings.positive("attention_multiplier", 1))
    return GraniteMoeConfig(
        **read_decoder(settings, attention.head_dim),
        embedding_gain=settings.positive("embedding_multiplier", 1),
        residual_gain=settings.positive("residual_multiplier", 1),
        logits_gain=1 / settings.positive("logits_scaling", 1),
        attention=(attention,) * settings.count("num_hidden_layers"),
        mlp_size=settings.count("intermediate_size"),
        # A softmax over the chosen experts alone is the same as one over all that is normalised afterwards.
        mixture=read_mixture(settings, "num_local_experts", "intermediate_size", normalised=True),
    )
