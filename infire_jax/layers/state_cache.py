"""The state of a recurrent layer: how the layer declares it, and what the layer gets of it in one step."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from infire_jax.kernels.attention.paged import PagedAttention
from infire_jax.kernels.state_pool import StateBatch, read_heads, write_heads
from infire_jax.layers.attention.cache import LayerCache
from infire_sharding import Axis


class StatePart(NamedTuple):
    """One array of a state. A layer with `CacheSpec(state=True)` lists them as its `state_parts`."""

    heads: Axis  # as the devices cut them; its `unit` is ignored
    size: int  # the float32 numbers of a head


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StateCache(LayerCache):
    """`pool` has the rows that `state_pool.py` describes. A kernel takes it with `states`, and returns it."""

    states: StateBatch
    kernel: PagedAttention = dataclasses.field(metadata={"static": True})  # it has the layer's own kernel

    def read(self, part: int, size: int) -> Float32[Array, "seqs heads size"]:
        """What each sequence starts from."""
        stored = read_heads(self.pool, self.states.sources[part], size)
        return jnp.where(self.states.fresh[:, None, None], 0, stored)

    def write(self, part: int, heads: Float32[Array, "seqs heads size"]) -> "StateCache":
        return dataclasses.replace(self, pool=write_heads(self.pool, self.states.targets[part], heads))
