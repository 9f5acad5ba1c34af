"""What each layer keeps in the pool's pages, and copies of it for a KV transfer.

The copies run under `shard_map`. A copied block has the checkpoint's heads, each once, so the two ends of a
transfer may cut them differently.
"""

import dataclasses
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from infire_jax.contracts.cache_spec import ROW_BYTES, CacheSpec, rows_of
from infire_jax.contracts.kv_transfer import BLOCK_TOKENS, LayerLayout
from infire_jax.kernels.attention.paged import Batch, KVShape, PagedAttention
from infire_jax.kernels.state_pool import read_heads, write_heads
from infire_jax.layers.attention.cache import Cache
from infire_jax.models import Decoder
from infire_jax.scheduler.cache_groups import CacheGroups
from infire_sharding import Axis


@dataclasses.dataclass(frozen=True)
class KVPages:
    """Pages of keys and values. `pool` is the array in its `view_shape`."""

    kernel: PagedAttention
    heads: Axis
    shape: KVShape
    spec: CacheSpec

    @property
    def page(self) -> jax.ShapeDtypeStruct:
        """One page on one device."""
        return self.kernel.pool(1, self.shape.kv_heads, self.shape.head_dim, self.shape.dtype)

    @property
    def page_bytes(self) -> int:
        return self.page.size * self.page.dtype.itemsize

    @property
    def block(self) -> jax.ShapeDtypeStruct:
        pool = jax.ShapeDtypeStruct((1, self.heads.groups, *self.page.shape[2:]), self.page.dtype)
        pages = np.zeros(BLOCK_TOKENS // self.kernel.page_size, np.int32)
        return jax.eval_shape(self.kernel.read_pages, pool, pages)

    @property
    def layout(self) -> LayerLayout:
        return LayerLayout(self.heads.groups, self.block.shape[-1], self.shape.dtype.name)

    def view_shape(self, array: Array) -> tuple[int, ...]:
        return array.size // self.page.size, *self.page.shape[1:]

    def cache(self, pool: Array, batch: Batch) -> Cache:
        return Cache(pool, batch, self.kernel, borrowed=self.spec.source is not None)

    def read(self, pool: Array, pages: Int[Array, " block"], tokens: Int[Array, ""]) -> Array:
        """The block's pages. What follows the first `tokens` is left from other requests, and is cleared."""
        size = self.kernel.page_size
        written = jnp.arange(len(pages) * size).reshape(-1, 1, 1, size, 1) < tokens
        return jnp.where(written, self.kernel.read_pages(pool, pages), 0)

    def write(self, pool: Array, pages: Int[Array, " block"], block: Array) -> Array:
        return self.kernel.write_pages(pool, pages, block)


@dataclasses.dataclass(frozen=True)
class StateRows:
    """One part of a recurrent state. A head is copied with all of its rows, whatever a kernel keeps there."""

    part: int
    heads: Axis
    rows: int  # of a head
    spec: CacheSpec

    @property
    def block(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((1, self.heads.size, self.rows * ROW_BYTES // 4), jnp.float32)

    @property
    def layout(self) -> LayerLayout:
        _, heads, numbers = self.block.shape
        return LayerLayout(heads, numbers, "float32", state=True)

    def view_shape(self, array: Array) -> tuple[int, ...]:
        lanes = ROW_BYTES // array.dtype.itemsize
        return array.size // lanes, lanes

    def read(self, pool: Array, firsts: Int[Array, " heads"], tokens: Int[Array, ""]) -> Array:
        return read_heads(pool, firsts[None], self.block.shape[2])

    def write(self, pool: Array, firsts: Int[Array, " heads"], block: Array) -> Array:
        return write_heads(pool, firsts[None], block)


Kept: TypeAlias = KVPages | StateRows


def kept_by(model: Decoder, kernel: PagedAttention) -> list[list[Kept]]:
    """For each layer the parts of its state, or its keys and values and then those of any indexer.

    `model` has its weights, or their shapes.
    """
    return [_kept_by(block.attention, kernel) for block in model.blocks]


def _kept_by(layer: Any, kernel: PagedAttention) -> list[Kept]:
    def heads(axis: Axis) -> Axis:
        return dataclasses.replace(axis, unit=1)

    if (spec := layer.cache_spec).state:
        parts = enumerate(layer.state_parts)
        return [StateRows(at, heads(part.heads), rows_of(part.size), spec) for at, part in parts]
    kept: list[Kept] = [KVPages(kernel, heads(layer.kv_heads), layer.kv_shape, spec)]
    if (indexer := getattr(layer, "indexer", None)) is not None:
        keys_alone = dataclasses.replace(kernel, rank=indexer.kv_shape.rank)
        kept.append(KVPages(keys_alone, heads(indexer.kv_heads), indexer.kv_shape, spec))
    return kept


def cache_groups_of(whole: Decoder, kernel: PagedAttention, step_tokens: int) -> CacheGroups:
    layers = kept_by(whole, kernel)
    sizes = [[each.page_bytes for each in layer if isinstance(each, KVPages)] for layer in layers]
    states = {
        tuple((each.heads.local, each.rows) for each in layer if isinstance(each, StateRows))
        for layer in layers
    } - {()}
    if len(states) > 1:
        raise ValueError("all recurrent layers of a model must have states of one shape")
    own, index = [sum(each[:1]) for each in sizes], [sum(each[1:]) for each in sizes]
    return CacheGroups.of(
        kernel.page_size, whole.cache_specs, step_tokens, own, min(states, default=()), index
    )
