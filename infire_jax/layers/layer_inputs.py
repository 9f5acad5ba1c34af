"""Per-layer embeddings: each layer gets a further input, which depends on the token alone."""

from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float, Int

from infire_jax.kernels.repeatable import scaled, settled
from infire_jax.layers.linear import Linear, Vocabulary
from infire_jax.layers.norm import RMSNorm
from infire_sharding import Axis

LAYER_INPUT = "layer input"  # the name under which a block is handed its own


class LayerInputs(nnx.Module):
    """The sum of a second table's row and a projection of the token's embedding."""

    def __init__(self, layers: int, size: int, vocab: Axis, hidden: Axis, epsilon: float) -> None:
        self.size, every = size, Axis(layers * size)
        self.table = Vocabulary("model.embed_tokens_per_layer", vocab, every)
        self.projection = Linear({"model.per_layer_model_projection": every}, hidden)
        self.norm = RMSNorm("model.per_layer_projection_norm", size, epsilon)

    def __call__(
        self, ids: Int[Array, " tokens"], embedded: Float[Array, "tokens hidden"]
    ) -> Float[Array, "tokens layers size"]:
        rows = scaled(self.table.embed(ids), self.size**0.5)
        projected = scaled(self.projection(embedded)[0], embedded.shape[-1] ** -0.5)
        rows, projected = (rearrange(each, "t (l d) -> t l d", d=self.size) for each in (rows, projected))
        return scaled(settled(self.norm(projected)) + rows, 0.5**0.5)
