"""Rotary position embedding."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float, Int

from infire_jax.kernels.repeatable import computed_once, settled


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rotation:
    """The angles of one step's tokens, which all layers share."""

    positions: Int[Array, " tokens"]
    cos: Float[Array, "tokens 1 1 dim/2"]
    sin: Float[Array, "tokens 1 2 dim/2"]  # negated for the first half
    interleaved: bool = dataclasses.field(metadata={"static": True})

    def __call__(self, x: Float[Array, "tokens heads dim"]) -> Float[Array, "tokens heads dim"]:
        """Rotate `x`, or only the start of each head if there are fewer angles than pairs.

        Interleaved pairs come out in two halves, in queries and keys alike, so no score changes.
        """
        if (turned := 2 * self.cos.shape[-1]) < x.shape[-1]:
            return jnp.concatenate([self(x[..., :turned]), x[..., turned:]], axis=-1)
        halves = rearrange(x, f"t h ({'d half' if self.interleaved else 'half d'}) -> t h half d", half=2)
        return (settled(halves * self.cos) + settled(halves[:, :, ::-1] * self.sin)).reshape(x.shape)


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians a position, for each pair of dimensions
    gain: float = 1.0
    interleaved: bool = False  # a pair is two adjacent dimensions, not one from each half

    def at(self, positions: Int[Array, " tokens"]) -> Rotation:
        angles = positions.astype(jnp.float32)[:, None, None, None] * np.array(self.frequencies, np.float32)
        gains = np.array([[-self.gain], [self.gain]], np.float32)
        cos, sin = computed_once(jnp.cos(angles) * self.gain), computed_once(jnp.sin(angles) * gains)
        return Rotation(positions, cos, sin, self.interleaved)
