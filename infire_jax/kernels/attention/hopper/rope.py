"""All between the QKV matmul and decode attention, as one kernel: split sums, norms, RoPE and the KV write.

The write cannot move into attention, where a draft token reads what another block would write for the token
before it. A block takes one token's share of 128 keys, one number to a thread: a KV head, or two small ones.
"""

import functools

import jax
import jax.numpy as jnp
from einops import rearrange
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from infire_jax.kernels.attention.hopper.merge import LANES
from infire_jax.kernels.attention.hopper.tiles import PAGE_SIZE, ROWS, Ref
from infire_jax.kernels.attention.paged import Batch, HeadTransform, KVShape
from unweight.hopper import launch
from unweight.hopper.tiles import load

LARGEST_GROUP = 16  # the block holds all of a group's heads in registers


def supports(shape: KVShape) -> bool:
    paired = shape.head_dim == LANES // 2 and shape.kv_heads % 2 == 0 and not shape.normalised
    return (shape.head_dim == LANES or paired) and shape.group <= LARGEST_GROUP and not shape.rank


def rotate_and_store(
    terms: Float32[Array, "parts rows qkv"],
    transform: HeadTransform,
    pool: Float[Array, "pages kv_heads 2 page_size dim"],
    batch: Batch,
    interpret: bool,
) -> tuple[Float[Array, "tokens*heads+64 dim"], Float[Array, "pages kv_heads 2 page_size dim"]]:
    """The queries as decode attention reads them, with 64 more rows that are never written, and the pool."""
    tokens, (_, kv_heads, _, _, dim) = len(batch.positions), pool.shape
    heads = terms.shape[2] // dim - 2 * kv_heads
    angles = (each.reshape(tokens, -1) for each in (transform.cos, transform.sin))
    cos, sin = (jnp.tile(each, (1, LANES // each.shape[1])) for each in angles)
    pages = jax.new_ref(pool)
    kernel = launch.kernel(
        functools.partial(_kernel, heads=heads, epsilon=transform.epsilon),
        "rope_and_store",
        tokens * kv_heads * dim // LANES,
        interpret,
        out_type=jax.ShapeDtypeStruct(((tokens * heads + ROWS) * dim // LANES, LANES), pool.dtype),
        scratch_types=(plgpu.SMEM(((heads // kv_heads + 2) * LANES,), jnp.float32),),
    )
    # `fun` is the kernel without its rule for `vmap`, through which JAX 0.10 cannot pass a ref.
    queries = kernel.fun(terms, cos, sin, transform.norms, batch.slots, batch.starts, pages)
    return rearrange(queries, "rows (heads dim) -> (rows heads) dim", dim=dim), jax.freeze(pages)


def _kernel(
    terms: Ref,
    cos: Ref,
    sin: Ref,
    norms: tuple[Ref, ...],
    slots: Ref,
    starts: Ref,
    pool: Ref,
    queries: Ref,
    line: Ref,
    *,
    heads: int,
    epsilon: float,
) -> None:
    _, kv_heads, _, _, dim = pool.shape
    group, together, half = heads // kv_heads, LANES // dim, dim // 2
    token, share = launch.divide(jax.lax.axis_index("block"), kv_heads // together)
    layout = plgpu.Layout.WG_STRIDED((LANES,), vec_size=1)

    def read(ref: Ref) -> Array:
        return load(ref, layout).astype(jnp.float32)

    def projected(index: Array) -> Array:
        parts = (read(terms.at[part, token, pl.ds(index * LANES, LANES)]) for part in range(len(terms)))
        return functools.reduce(jnp.add, parts)

    # Every load from global memory comes before the first barrier, so that their waits overlap.
    slot, live = slots[token], token < starts[len(starts) - 1]
    cosines, sines, weights = read(cos.at[token]), read(sin.at[token]), [read(norm) for norm in norms]
    values = projected((heads + kv_heads) // together + share)
    turning = [projected(share * group + member) for member in range(group)]
    turning.append(projected(heads // together + share))
    if weights:
        turning = [
            head * jax.lax.rsqrt((head * head).sum() * (1 / dim) + epsilon) * weights[index == group]
            for index, head in enumerate(turning)
        ]

    # A number's partner lies with another warp, half a head further on or further back.
    for index, head in enumerate(turning):
        line[pl.ds(half + index * LANES, LANES)] = head
    plgpu.commit_smem()  # for its barrier
    leads = plgpu.broadcasted_iota(jnp.int32, (LANES,), 0, layout=layout) & half == 0

    def rotated(index: int) -> Array:
        behind, ahead = (read(line.at[pl.ds(index * LANES + shift, LANES)]) for shift in (0, dim))
        return (turning[index] * cosines + jnp.where(leads, ahead, behind) * sines).astype(pool.dtype)

    for member in range(group):
        queries[token * (heads // together) + share * group + member] = rotated(member)
    keys = rotated(group)

    @pl.when(live)
    def store() -> None:
        page, row = launch.divide(slot, PAGE_SIZE)
        for part, entry in enumerate((keys, values.astype(pool.dtype))):
            pool[page, pl.ds(share * together, together), part, row] = entry.reshape(together, dim)
