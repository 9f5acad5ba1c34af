"""Copies a block of pages out of one layer's pool, and into another's. Both run under `shard_map`.

Between the two, a block has the checkpoint's heads, each once, so the sides may cut them differently.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from infire_jax.handover.contract import BLOCK_TOKENS
from infire_jax.layers.attention.paged import PagedAttention
from infire_sharding import Axis


def shape(kernel: PagedAttention, heads: int, pool: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Of one layer's block."""
    pool = jax.ShapeDtypeStruct((1, heads, *pool.shape[2:]), pool.dtype)
    return jax.eval_shape(kernel.read_pages, pool, np.zeros(BLOCK_TOKENS // kernel.page_size, np.int32))


def extract(
    kernel: PagedAttention,
    heads: Axis,
    pool: Shaped[Array, "pages local 2 page dim"],
    pages: Int[Array, " block"],
    tokens: Int[Array, ""],
) -> Shaped[Array, "block heads 2 page dim"]:
    """What follows the first `tokens` is cleared, since it is left over from other requests."""
    heads, page_size = dataclasses.replace(heads, unit=1), kernel.page_size
    written = jnp.arange(len(pages) * page_size).reshape(-1, 1, 1, page_size, 1) < tokens
    local = jnp.where(written, kernel.read_pages(pool, pages), 0)
    every = heads.stack(local.reshape(len(pages), -1)).reshape(len(pages), -1, *local.shape[2:])
    return every[:, np.unique(held(heads), return_index=True)[1]]


def insert(
    kernel: PagedAttention,
    heads: Axis,
    pool: Shaped[Array, "pages local 2 page dim"],
    pages: Int[Array, " block"],
    block: Shaped[Array, "block heads 2 page dim"],
) -> Shaped[Array, "pages local 2 page dim"]:
    heads = dataclasses.replace(heads, unit=1)
    return kernel.write_pages(pool, pages, block[:, jnp.asarray(held(heads))[heads.shard()]])


def held(heads: Axis) -> Int[np.ndarray, "shards local"]:
    return np.stack([heads.indices(shard) for shard in range(heads.ways)])
