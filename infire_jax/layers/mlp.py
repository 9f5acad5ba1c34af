"""The gated feed-forward layer."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from infire_jax.kernels.repeatable import settled
from infire_jax.layers.linear import Deferred, Linear
from infire_sharding import Axis

Gating: TypeAlias = Callable[[Array, Array], Array]  # of the gate and up projections; it must be hashable


def swiglu(gate: Float[Array, "*shape"], up: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jax.nn.silu(gate) * up


def geglu(gate: Float[Array, "*shape"], up: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """With GELU in its tanh form, where `(1 + tanh(u)) / 2` is `sigmoid(2 * u)`."""
    slope = settled(settled(gate * gate) * 0.044715) + 1
    return gate * jax.nn.sigmoid(settled(settled(gate * slope) * (8 / np.pi) ** 0.5)) * up


@dataclasses.dataclass(frozen=True)
class ClampedSwiglu:
    """With a steeper sigmoid, both inputs held within a limit, and one added to the second."""

    alpha: float
    limit: float

    def __call__(self, gate: Float[Array, "*shape"], up: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        return gate * jax.nn.sigmoid(settled(gate * self.alpha)) * (up + 1)


class SwiGLU(nnx.Module):
    """A gated linear unit. Another `gating` makes it one of SwiGLU's variants."""

    def __init__(
        self, name: str, hidden: Axis, width: Axis, bias: bool = False, gating: Gating = swiglu
    ) -> None:
        self.gating = gating
        self.gate_up = Linear({f"{name}.gate_proj": width, f"{name}.up_proj": width}, hidden, bias)
        self.down = Linear({f"{name}.down_proj": hidden}, width, bias)

    @property
    def input_dtype(self) -> np.dtype:
        return self.gate_up.input_dtype

    def __call__(self, x: Float[Array, "tokens hidden"], live: Array | None = None) -> Deferred:
        # Padding costs a dense layer no more weights, so it has no use for `live`.
        return self.down.deferred(self.activations(x))

    def activations(self, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens width"]:
        return self.gating(*self.gate_up(x))
