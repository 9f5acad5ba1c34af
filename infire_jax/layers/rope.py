"""Rotary position embedding."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from infire_jax.layers.repeatable import settled


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rotation:
    """The angles of one step's tokens, which all layers share."""

    cos: Float[Array, "tokens 1 dim/2"]
    sin: Float[Array, "tokens 1 dim/2"]

    def __call__(self, x: Float[Array, "tokens heads dim"]) -> Float[Array, "tokens heads dim"]:
        a, b = jnp.split(x, 2, axis=-1)
        first = settled(a * self.cos) - settled(b * self.sin)
        return jnp.concatenate([first, settled(b * self.cos) + settled(a * self.sin)], axis=-1)


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians a position, for each pair of dimensions
    gain: float = 1.0

    def at(self, positions: Int[Array, " tokens"]) -> Rotation:
        angles = positions.astype(jnp.float32)[:, None, None] * np.array(self.frequencies, np.float32)
        return Rotation(jnp.cos(angles) * self.gain, jnp.sin(angles) * self.gain)
