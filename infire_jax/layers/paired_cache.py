"""The two caches of a layer whose indexer keeps keys of its own."""

import dataclasses

import jax
from jaxtyping import Array, Bool

from infire_jax.layers.attention.cache import Cache


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PairedCache:
    """Both follow the layer's page table, in different arrays."""

    own: Cache
    index: Cache

    @property
    def live(self) -> Bool[Array, " tokens"]:
        return self.own.live
