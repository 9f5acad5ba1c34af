"""One layer's pages within the pool: the view that the layer gets, and copies of them for a KV transfer.

All of it runs under `shard_map`. A copied block has the checkpoint's heads, each once, so the two ends of a
transfer may cut them differently.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from infire_jax.contracts.cache_spec import CacheSpec
from infire_jax.contracts.kv_transfer import BLOCK_TOKENS, LayerLayout
from infire_jax.kernels.attention.paged import Batch, KVShape, PagedAttention
from infire_jax.layers.attention.cache import Cache, LayerCache, StateCache, read_state, write_state
from infire_jax.models import Decoder
from infire_jax.scheduler.cache_groups import CacheGroups, Placement
from infire_sharding import Axis


@dataclasses.dataclass(frozen=True)
class KVPages:
    """Pages of keys and values. `pool` is the array as `view` gives it."""

    kernel: PagedAttention
    heads: Axis
    shape: KVShape
    spec: CacheSpec

    @property
    def page(self) -> jax.ShapeDtypeStruct:
        """One page on one device."""
        return self.kernel.pool(1, self.shape.kv_heads, self.shape.head_dim, self.shape.dtype)

    @property
    def block(self) -> jax.ShapeDtypeStruct:
        pool = jax.ShapeDtypeStruct((1, self.heads.groups, *self.page.shape[2:]), self.page.dtype)
        pages = np.zeros(BLOCK_TOKENS // self.kernel.page_size, np.int32)
        return jax.eval_shape(self.kernel.read_pages, pool, pages)

    @property
    def layout(self) -> LayerLayout:
        return LayerLayout(self.heads.groups, self.block.shape[-1], self.shape.dtype.name)

    def view(self, array: Array, places: int) -> Array:
        return array.reshape(len(array) * places, *self.page.shape[1:])

    def cache(self, pool: Array, batch: Batch) -> Cache:
        return Cache(pool, batch, self.kernel, borrowed=self.spec.source is not None)

    def read(self, pool: Array, pages: Int[Array, " block"], tokens: Int[Array, ""]) -> Array:
        """The block's pages. What follows the first `tokens` is left from other requests, and is cleared."""
        size = self.kernel.page_size
        written = jnp.arange(len(pages) * size).reshape(-1, 1, 1, size, 1) < tokens
        return jnp.where(written, self.kernel.read_pages(pool, pages), 0)

    def write(self, pool: Array, pages: Int[Array, " block"], tokens: Int[Array, ""], block: Array) -> Array:
        return self.kernel.write_pages(pool, pages, block)


@dataclasses.dataclass(frozen=True)
class StatePages:
    """Pages of a recurrent state. A block holds only the state after its last token."""

    page_size: int
    heads: Axis
    size: int

    @property
    def page(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1, *self._shape), jnp.float32)

    @property
    def block(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1, self.heads.groups, self.size), jnp.float32)

    @property
    def layout(self) -> LayerLayout:
        return LayerLayout(self.heads.groups, self.size, "float32", state=True)

    def view(self, array: Array, places: int) -> Array:
        return array.reshape(len(array) * places, -1)

    def cache(self, pool: Array, batch: Batch) -> StateCache:
        return StateCache(pool, batch, self._shape, self.page_size)

    def read(self, pool: Array, pages: Int[Array, " block"], tokens: Int[Array, ""]) -> Array:
        return read_state(pool, pages[(tokens - 1) // self.page_size], self._shape)[None]

    def write(self, pool: Array, pages: Int[Array, " block"], tokens: Int[Array, ""], block: Array) -> Array:
        return write_state(pool, pages[(tokens - 1) // self.page_size], block)

    @property
    def _shape(self) -> tuple[int, int]:
        return self.heads.local_groups, self.size


LayerPages: TypeAlias = KVPages | StatePages


def pages_of(model: Decoder, kernel: PagedAttention) -> list[LayerPages]:
    """The pages of each layer. `model` has its weights, or their shapes."""
    found: list[LayerPages] = []
    for layer in (block.attention for block in model.blocks):
        heads, spec = dataclasses.replace(layer.kv_heads, unit=1), layer.cache_spec
        if spec.state:
            found.append(StatePages(kernel.page_size, heads, spec.state))
        else:
            found.append(KVPages(kernel, heads, layer.kv_shape, spec))
    return found


def cache_groups_of(whole: Decoder, kernel: PagedAttention, step_tokens: int) -> CacheGroups:
    sizes = [math.prod(each.page.shape) * each.page.dtype.itemsize for each in pages_of(whole, kernel)]
    return CacheGroups.of(kernel.page_size, whole.cache_specs, step_tokens, sizes)


def array_page(layers: Sequence[LayerPages], groups: CacheGroups) -> jax.ShapeDtypeStruct:
    """One device's page of a stage's arrays: that of its layers if they agree, or else a flat one."""
    pages = [each.page for each in layers if isinstance(each, KVPages)]
    dtype = pages[0].dtype if pages else np.dtype(np.float32)
    if (
        pages
        and {each.page for each in layers} == {pages[0]}
        and pages[0].size * dtype.itemsize == groups.page_bytes
    ):
        return pages[0]
    return jax.ShapeDtypeStruct((1, 1, groups.page_bytes // dtype.itemsize), dtype)


@dataclasses.dataclass(frozen=True)
class StageCaches:
    """A stage's arrays, by a layer's place in the stage. Layers may share an array."""

    layers: Sequence[LayerPages]
    placements: Sequence[Placement]
    pools: list[Array]
    batches: Sequence[Batch] = ()  # of each page table
    page_size: int = 1

    def __getitem__(self, layer: int) -> LayerCache:
        at, size = self.placements[layer], self.page_size
        batch = self.batches[at.table]
        if at.places > 1:
            slots = at.entries(batch.slots // size) * size + batch.slots % size
            batch = dataclasses.replace(batch, slots=slots, page_tables=at.entries(batch.page_tables))
        return self.layers[layer].cache(self._view(layer), batch)

    def __setitem__(self, layer: int, cache: LayerCache) -> None:
        self._put_back(layer, cache.pool)

    def extract(
        self, layer: int, tables: Int[Array, "tables block"], tokens: Array
    ) -> Shaped[Array, "n heads ..."]:
        at, heads = self.placements[layer], self.layers[layer].heads
        local = self.layers[layer].read(self._view(layer), at.entries(tables[at.table]), tokens)
        every = heads.stack(local.reshape(len(local), -1)).reshape(len(local), -1, *local.shape[2:])
        return every[:, np.unique(_held(heads), return_index=True)[1]]

    def insert(self, layer: int, tables: Int[Array, "tables block"], tokens: Array, block: Array) -> None:
        at, heads = self.placements[layer], self.layers[layer].heads
        own = block[:, jnp.asarray(_held(heads))[heads.shard()]]
        pages = at.entries(tables[at.table])
        self._put_back(layer, self.layers[layer].write(self._view(layer), pages, tokens, own))

    def _view(self, layer: int) -> Array:
        at = self.placements[layer]
        return self.layers[layer].view(self.pools[at.array], at.places)

    def _put_back(self, layer: int, pool: Array) -> None:
        array = self.placements[layer].array
        self.pools[array] = pool.reshape(self.pools[array].shape)


def _held(heads: Axis) -> Int[np.ndarray, "shards local"]:
    return np.stack([heads.indices(shard) for shard in range(heads.ways)])
