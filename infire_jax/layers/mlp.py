"""The gated feed-forward layer."""

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from infire_jax.layers.linear import Deferred, Linear
from infire_sharding import Axis


class SwiGLU(nnx.Module):
    def __init__(self, name: str, hidden: Axis, width: Axis, bias: bool = False) -> None:
        self.gate_up = Linear({f"{name}.gate_proj": width, f"{name}.up_proj": width}, hidden, bias)
        self.down = Linear({f"{name}.down_proj": hidden}, width, bias)

    @property
    def input_dtype(self) -> np.dtype:
        return self.gate_up.input_dtype

    def __call__(self, x: Float[Array, "tokens hidden"], live: Array | None = None) -> Deferred:
        # Padding costs a dense layer no more weights, so it has no use for `live`.
        return self.down.deferred(self.activations(x))

    def activations(self, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens width"]:
        gate, up = self.gate_up(x)
        return jax.nn.silu(gate) * up
