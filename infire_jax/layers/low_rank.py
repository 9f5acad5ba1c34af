"""LoRA's update of one projection. It runs beside the matrix and is never added to it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

import unweight
from infire_jax.kernels.repeatable import scaled
from infire_sharding import Axis, Joined


class LowRank(nnx.Module):
    """`scale * x @ a.T @ b.T`, in float32.

    An engine loads the factors as it does any matrix: cut for each device, and for the kernels that sum in
    one order. For training they are plain arrays, whole on every device.
    """

    def __init__(self, a: Any, b: Any, scale: float) -> None:
        self.a, self.b, self.scale = nnx.LoRAParam(a), nnx.LoRAParam(b), scale

    def __call__(
        self, x: Float[Array, "tokens in"], inputs: Axis, outputs: Axis | Joined
    ) -> Float[Array, "tokens out"]:
        """The update for `x`. Where `inputs` is cut, this is one device's part of the sum."""
        a, b = self.a.get_value(), self.b.get_value()
        if isinstance(a, unweight.Packed):
            return scaled(unweight.matmul(unweight.matmul(x, a), b), self.scale)
        return scaled(x @ own_rows(a.T, inputs) @ own_rows(b, outputs).T, self.scale)


def own_rows(whole: Float[Array, "size rank"], axis: Axis | Joined) -> Float[Array, "local rank"]:
    if axis.ways == 1:
        return whole
    return whole[jnp.asarray(np.stack([axis.indices(shard) for shard in range(axis.ways)]))[axis.shard()]]
