"""Attention for chunks of prompts, which is bound by the speed of the tensor cores.

A row is one query head of one token. The rows that share a key head are cut into tiles that stay within a
sequence, so any size of group fills wgmma's rows. A block takes one tile: one warpgroup fetches pages, and
two share them, each with half the rows, so that one's softmax can overlap the other's wgmma.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from infire_jax.layers.attention.hopper import tiles
from infire_jax.layers.attention.hopper.tiles import PAGE_SIZE, ROWS, Ref, Softmax
from infire_jax.layers.attention.paged import Batch

CONSUMERS = 2
TILE_ROWS = CONSUMERS * ROWS
STEP_PAGES = 2
STEP_KEYS = STEP_PAGES * PAGE_SIZE
STAGES = 3
# Three warpgroups start with 168 registers a thread. Asking for more than their sum would hang the block.
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232


class Plan(NamedTuple):
    """Later tiles of a sequence see more keys, so the order is reversed to start the longest first."""

    seqs: Int[Array, " tiles"]  # -1 for the tiles that this step does not need, which come last
    first_rows: Int[Array, " tiles"]
    firsts: Int[Array, "tiles rows"]  # rows past a sequence's end repeat its last token's
    lasts: Int[Array, "tiles rows"]


class Ring(NamedTuple):
    """Stages of keys or of values. They are apart so that scoring starts before the values arrive."""

    stages: Ref
    filled: Ref
    emptied: Ref


class Span(NamedTuple):
    """The positions that any row of a tile sees, from the start of a page."""

    start: Int[Array, ""]
    last: Int[Array, ""]
    steps: Int[Array, ""]


def make_plan(batch: Batch, firsts: Array, group: int) -> tuple[Plan, Int[Array, "tokens group"]]:
    """The plan, and which row of the kernel's result belongs to each token and head of a group."""
    tokens, starts = len(firsts), batch.starts
    # Each sequence may end in a tile that is all but empty.
    most_tiles = (tokens * group + min(tokens, len(starts) - 1) * (TILE_ROWS - 1)) // TILE_ROWS
    tile_starts = jnp.cumulative_sum(-(-jnp.diff(starts) * group // TILE_ROWS), include_initial=True)
    last_tile = tile_starts[-1] - 1

    tile = last_tile - jnp.arange(most_tiles)
    seqs = jnp.searchsorted(tile_starts[1:-1], tile, side="right", method="compare_all")
    first_rows = starts[seqs] * group + (tile - tile_starts[seqs]) * TILE_ROWS
    owners = jnp.minimum((first_rows[:, None] + jnp.arange(TILE_ROWS)) // group, starts[seqs + 1, None] - 1)
    plan = Plan(jnp.where(tile >= 0, seqs, -1), first_rows, firsts[owners], batch.positions[owners])

    token = jnp.arange(tokens)[:, None]
    seqs = jnp.searchsorted(starts[1:-1], token, side="right", method="compare_all")
    row = (token - starts[seqs]) * group + jnp.arange(group)
    return plan, (last_tile - tile_starts[seqs] - row // TILE_ROWS) * TILE_ROWS + row % TILE_ROWS


def attend(
    q: Float[Array, "tokens heads dim"],
    pool: Float[Array, "pages kv_heads 2 page_size dim"],
    batch: Batch,
    firsts: Int[Array, " tokens"],
    scale: float,
    interpret: bool,
) -> Float[Array, "tokens heads dim"]:
    (tokens, heads, dim), kv_heads = q.shape, pool.shape[1]
    plan, result_rows = make_plan(batch, firsts, heads // kv_heads)
    # A sequence's last tile reads on into the next one's queries, or this padding. Rows never mix.
    queries = rearrange(q.astype(pool.dtype), "t (kv group) d -> kv (t group) d", kv=kv_heads)
    queries = jnp.pad(queries, ((0, 0), (0, TILE_ROWS), (0, 0)))
    ring = Ring(
        tiles.swizzled((STAGES, STEP_KEYS, dim), pool.dtype),
        plgpu.Barrier(num_arrivals=STEP_PAGES, num_barriers=STAGES),
        plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=STAGES),
    )
    out = tiles.launch(
        functools.partial(_kernel, scale=scale),
        "attention_prefill",
        interpret,
        out_type=jax.ShapeDtypeStruct((len(plan.seqs) * TILE_ROWS, kv_heads, dim), jnp.float32),
        scratch_types=(
            tiles.swizzled((CONSUMERS, ROWS, dim), pool.dtype),
            ring,
            ring,
            plgpu.Barrier(num_arrivals=STEP_PAGES),
        ),
        grid=(len(plan.seqs), kv_heads),
        grid_names=("tile", "kv_head"),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
    )(plan, batch.page_tables, queries, rearrange(pool, "p kv two t d -> (p kv two) t d"))
    out = rearrange(out.at[result_rows].get(mode="clip"), "t group kv d -> t (kv group) d")
    return jnp.where((jnp.arange(tokens) < batch.starts[-1])[:, None, None], out, 0)


def _kernel(
    plan: Plan,
    tables: Ref,
    queries: Ref,
    pool: Ref,
    out: Ref,
    staged_queries: Ref,
    keys: Ring,
    values: Ring,
    last_values_filled: Ref,
    *,
    scale: float,
) -> None:
    tile, kv_head, warpgroup = (jax.lax.axis_index(name) for name in ("tile", "kv_head", "warpgroup"))
    seq, kv_heads = plan.seqs[tile], len(queries)
    first, last = plan.firsts[tile, 0], plan.lasts[tile, TILE_ROWS - 1]
    start = first - jax.lax.rem(first, PAGE_SIZE)
    span = Span(start, last, jax.lax.div(last - start, STEP_KEYS) + 1)

    def produce() -> None:
        plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
        _produce(span, tables.at[seq], pool, kv_head, kv_heads, keys, values, last_values_filled)

    def consume() -> None:
        plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
        row, q = warpgroup * ROWS, staged_queries.at[warpgroup]
        q[...] = tiles.load_queries(queries.at[kv_head], plan.first_rows[tile] + row)
        plgpu.commit_smem()
        firsts, lasts = (bounds.at[tile, pl.ds(row, ROWS)] for bounds in (plan.firsts, plan.lasts))
        result = _consume(span, q, firsts, lasts, keys, values, scale)
        out[pl.ds(tile * TILE_ROWS + row, ROWS), kv_head] = result

    pl.when(seq >= 0)(lambda: jax.lax.cond(warpgroup < CONSUMERS, consume, produce))


def _produce(
    span: Span,
    table: Ref,
    pool: Ref,
    kv_head: Array,
    kv_heads: int,
    keys: Ring,
    values: Ring,
    last_values_filled: Ref,
) -> None:
    def fetch(step: Array, values_filled: Ref) -> None:
        stage, position = jax.lax.rem(step, STAGES), span.start + step * STEP_KEYS
        # A step that runs past the last page takes that page again, and all of it counts as stale.
        positions = [jnp.minimum(position + i * PAGE_SIZE, span.last) for i in range(STEP_PAGES)]
        pages = [table[jax.lax.div(position, PAGE_SIZE)] for position in positions]
        for half, (ring, filled) in enumerate([(keys, keys.filled.at[stage]), (values, values_filled)]):
            pl.when(step >= STAGES)(functools.partial(plgpu.barrier_wait, ring.emptied.at[stage]))
            for i, page in enumerate(pages):
                source = pool.at[(page * kv_heads + kv_head) * 2 + half]
                plgpu.copy_gmem_to_smem(
                    source, ring.stages.at[stage, pl.ds(i * PAGE_SIZE, PAGE_SIZE)], filled
                )

    last_step = span.steps - 1
    pl.loop(0, last_step)(lambda step: fetch(step, values.filled.at[jax.lax.rem(step, STAGES)]))

    # The last values report here, and are handed on once their stale rows are gone.
    fetch(last_step, last_values_filled)
    plgpu.barrier_wait(last_values_filled)
    stage, live = jax.lax.rem(last_step, STAGES), span.last + 1 - span.start - last_step * STEP_KEYS
    for row in range(0, STEP_KEYS, PAGE_SIZE):
        erase = functools.partial(
            tiles.erase_stale, values.stages.at[stage, pl.ds(row, PAGE_SIZE)], live - row
        )
        pl.when(live < row + PAGE_SIZE)(erase)
        plgpu.barrier_arrive(values.filled.at[stage])


def _consume(
    span: Span, q: Ref, firsts: Ref, lasts: Ref, keys: Ring, values: Ring, scale: float
) -> Float[Array, "rows dim"]:
    first, last = (plgpu.load(bounds, layout=tiles.COLUMN, optimized=False) for bounds in (firsts, lasts))
    # Neither bound falls from row to row, so every row sees what lies between these two.
    latest_first, earliest_last = firsts[ROWS - 1], lasts[0]

    def add_step(step: Array, softmax: Softmax) -> Softmax:
        stage, position = jax.lax.rem(step, STAGES), span.start + step * STEP_KEYS
        partly_hidden = (position < latest_first) | (position + STEP_KEYS - 1 > earliest_last)

        def release(ring: Ring) -> None:
            # Only a stage that will be filled again is released, so every phase of a barrier is awaited.
            pl.when(step + STAGES < span.steps)(lambda: plgpu.barrier_arrive(ring.emptied.at[stage]))

        plgpu.barrier_wait(keys.filled.at[stage])
        scores = tiles.score(q, keys.stages.at[stage], partly_hidden, first - position, last - position)
        release(keys)
        softmax, weights = softmax.weigh(scores, scale)
        plgpu.barrier_wait(values.filled.at[stage])
        softmax = softmax.mix(weights, values.stages.at[stage])
        release(values)
        return softmax

    return jax.lax.fori_loop(0, span.steps, add_step, Softmax.empty(q.shape[1])).result()
