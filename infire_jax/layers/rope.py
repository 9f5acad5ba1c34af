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

    positions: Int[Array, " tokens"]
    cos: Float[Array, "tokens 1 dim/2"]
    sin: Float[Array, "tokens 1 dim/2"]
    interleaved: bool = dataclasses.field(metadata={"static": True})

    def __call__(self, x: Float[Array, "tokens heads dim"]) -> Float[Array, "tokens heads dim"]:
        """Interleaved pairs come out in two halves. Queries and keys alike, so no score changes."""
        a, b = (x[..., 0::2], x[..., 1::2]) if self.interleaved else jnp.split(x, 2, axis=-1)
        first = settled(a * self.cos) - settled(b * self.sin)
        return jnp.concatenate([first, settled(b * self.cos) + settled(a * self.sin)], axis=-1)


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians a position, for each pair of dimensions
    gain: float = 1.0
    interleaved: bool = False  # a pair is two adjacent dimensions, not one from each half

    def at(self, positions: Int[Array, " tokens"]) -> Rotation:
        angles = positions.astype(jnp.float32)[:, None, None] * np.array(self.frequencies, np.float32)
        return Rotation(positions, jnp.cos(angles) * self.gain, jnp.sin(angles) * self.gain, self.interleaved)
