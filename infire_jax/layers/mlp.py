"""The gated feed-forward layer."""

import jax
from flax import nnx
from jaxtyping import Array, Float

from infire_jax.layers.linear import Linear
from infire_sharding import Axis


class SwiGLU(nnx.Module):
    def __init__(self, name: str, hidden: Axis, width: Axis, bias: bool = False) -> None:
        self.gate_up = Linear({f"{name}.gate_proj": width, f"{name}.up_proj": width}, hidden, bias)
        self.down = Linear({f"{name}.down_proj": hidden}, width, bias)

    def __call__(
        self, x: Float[Array, "tokens hidden"], live: Array | None = None
    ) -> Float[Array, "tokens hidden"]:
        # Padding costs a dense layer no more weights, so it has no use for `live`.
        gate, up = self.gate_up(x)
        (out,) = self.down(jax.nn.silu(gate) * up)
        return out
