"""Root-mean-square normalisation."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from infire_jax.kernels.repeatable import inverse_rms
from infire_jax.layers.stored import Stored
from infire_sharding import Axis


class RMSNorm(nnx.Module):
    """Normalises, and scales by `offset + weight`."""

    def __init__(self, name: str, size: int, epsilon: float, offset: float = 0.0) -> None:
        self.weight: nnx.Param[Any] = nnx.Param(Stored((f"{name}.weight",), (Axis(size),)))
        self.epsilon, self.offset = epsilon, offset

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        weight = self.weight.get_value().astype(jnp.float32)
        return normalise(x, self.epsilon) * (self.offset + weight if self.offset else weight)


def normalise(x: Float[Array, "*batch size"], epsilon: float) -> Float[Array, "*batch size"]:
    return x * inverse_rms(x, epsilon)
