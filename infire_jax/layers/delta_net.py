"""Gated DeltaNet, a linear attention whose state has one size however long the sequence is."""

import dataclasses
from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from infire_jax.contracts.cache_spec import CacheSpec
from infire_jax.kernels.delta_net.op import DeltaNetOp
from infire_jax.kernels.delta_net.rule import DeltaShape, Weights
from infire_jax.kernels.delta_net.uncached import over_sequences
from infire_jax.layers.attention.uncached import Uncached
from infire_jax.layers.linear import Deferred, Linear
from infire_jax.layers.rope import Rotation
from infire_jax.layers.state_cache import StateCache, StatePart
from infire_jax.layers.stored import Stored
from infire_sharding import Axis, Joined, Partition


class DeltaNet(nnx.Module):
    """Devices share out the key heads, each with its value heads, so that no state lies on two of them."""

    def __init__(self, name: str, shape: DeltaShape, hidden: Axis, partition: Partition) -> None:
        key_heads = partition.axis("heads", shape.key_heads)
        heads = dataclasses.replace(key_heads, members=shape.group)
        keys = dataclasses.replace(key_heads, unit=shape.key_dim)
        values = dataclasses.replace(heads, unit=shape.value_dim)
        channels = Joined((keys, keys, values))
        self.shape = dataclasses.replace(shape, key_heads=key_heads.local)
        self.cache_spec = CacheSpec(state=True)
        self.state_parts = StatePart(heads, shape.matrix_size), StatePart(key_heads, shape.history_size)

        outputs: dict[str, Axis | Joined] = {"qkv": channels, "z": values, "b": heads, "a": heads}
        self.inputs = Linear({f"{name}.in_proj_{part}": axis for part, axis in outputs.items()}, hidden)
        self.conv: nnx.Param[Any] = nnx.Param(
            Stored((f"{name}.conv1d.weight",), (channels,), trailing=(Axis(1), Axis(shape.taps)))
        )
        self.log_rate: nnx.Param[Any] = nnx.Param(Stored((f"{name}.A_log",), (heads,)))
        self.step_bias: nnx.Param[Any] = nnx.Param(Stored((f"{name}.dt_bias",), (heads,)))
        self.norm: nnx.Param[Any] = nnx.Param(Stored((f"{name}.norm.weight",), (Axis(shape.value_dim),)))
        self.out = Linear({f"{name}.out_proj": hidden}, values)

    @property
    def cache_ops(self) -> tuple[DeltaNetOp]:
        return (DeltaNetOp(self.shape, self.inputs.dtype),)

    @property
    def input_dtype(self) -> np.dtype:
        return self.inputs.input_dtype

    def __call__(
        self, x: Float[Array, "tokens hidden"], rotate: Rotation, cache: StateCache | Uncached
    ) -> tuple[Deferred, StateCache | Uncached]:
        conv, *vectors = (each.get_value() for each in (self.conv, self.log_rate, self.step_bias, self.norm))
        weights, projected = Weights(conv[:, 0], *vectors), self.inputs.local(x)
        if isinstance(cache, Uncached):
            mixed = over_sequences(self.shape, weights, projected, cache.positions, cache.sequences > 0)
        else:
            kernel = cache.kernel.kernel_for(*self.cache_ops)
            mixed, pool = kernel(weights, projected, cache.pool, cache.states)
            cache = dataclasses.replace(cache, pool=pool)
        return self.out.deferred(mixed), cache
