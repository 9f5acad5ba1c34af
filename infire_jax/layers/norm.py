"""Root-mean-square normalisation."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from infire_jax.kernels.repeatable import inverse_rms
from infire_jax.layers.stored import Stored
from infire_sharding import Axis


class RMSNorm(nnx.Module):
    def __init__(self, name: str, size: int, epsilon: float) -> None:
        self.weight: nnx.Param[Any] = nnx.Param(Stored((f"{name}.weight",), (Axis(size),)))
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        return normalise(x, self.epsilon) * self.weight.get_value().astype(jnp.float32)


def normalise(x: Float[Array, "*batch size"], epsilon: float) -> Float[Array, "*batch size"]:
    return x * inverse_rms(x, epsilon)
