"""Attention for chunks of prompts, which is bound by the speed of the tensor cores.

A block does one job for one key head. One warpgroup fetches pages, and two share them, each with half of the
rows. They take turns at the softmax, so that one's softmax overlaps the other's wgmma.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from infire_jax.kernels.attention.hopper import tiles
from infire_jax.kernels.attention.hopper.jobs import JobPlan, Span, merge_splits, plan_prefill
from infire_jax.kernels.attention.hopper.tiles import PAGE_SIZE, ROWS, Ref, Softmax
from infire_jax.kernels.attention.paged import Batch

CONSUMERS = 2
TILE_ROWS = CONSUMERS * ROWS
# Three warpgroups start with 168 registers a thread. Asking for more than their sum would hang the block.
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 40, 232


class Tiling(NamedTuple):
    step_keys: int  # whole pages
    stages: int


# By the size of a head. Results of 256 take over half of a consumer's registers, and leave room for the
# scores of one page.
TILINGS = {64: Tiling(2 * PAGE_SIZE, 3), 128: Tiling(2 * PAGE_SIZE, 3), 256: Tiling(PAGE_SIZE, 2)}


class Ring(NamedTuple):
    """Stages of keys or of values. They are apart so that scoring starts before the values arrive."""

    stages: Ref
    filled: Ref
    emptied: Ref


def attend(
    q: Float[Array, "tokens heads dim"],
    pool: Float[Array, "pages kv_heads 2 page_size dim"],
    batch: Batch,
    firsts: Int[Array, " tokens"],
    sinks: Float[Array, " heads"] | None,
    scale: float,
    multiprocessors: int,
    interpret: bool,
) -> Float[Array, "tokens heads dim"]:
    (_, heads, dim), kv_heads = q.shape, pool.shape[1]
    group, at_once = heads // kv_heads, multiprocessors // kv_heads
    step_keys, stages = TILINGS[dim]
    plan, rows, written = plan_prefill(batch, firsts, group, at_once, TILE_ROWS, step_keys)
    jobs = len(plan.seqs)
    # A sequence's last tile reads on into the next one's queries, or this padding. Rows never mix.
    queries = rearrange(q.astype(pool.dtype), "t (kv group) d -> kv (t group) d", kv=kv_heads)
    queries = jnp.pad(queries, ((0, 0), (0, TILE_ROWS), (0, 0)))
    ring = Ring(
        tiles.swizzled((stages, step_keys, dim), pool.dtype),
        plgpu.Barrier(num_arrivals=step_keys // PAGE_SIZE, num_barriers=stages),
        plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=stages),
    )
    partials, log_totals = tiles.launch(
        functools.partial(_kernel, scale=scale),
        "attention_prefill",
        interpret,
        out_type=(
            jax.ShapeDtypeStruct((kv_heads, jobs * TILE_ROWS, dim), jnp.float32),
            jax.ShapeDtypeStruct((kv_heads, jobs * TILE_ROWS), jnp.float32),
        ),
        scratch_types=(
            tiles.swizzled((CONSUMERS, ROWS, dim), pool.dtype),
            ring,
            ring,
            plgpu.Barrier(num_arrivals=step_keys // PAGE_SIZE),
            plgpu.Barrier(num_barriers=CONSUMERS),
        ),
        grid=(jobs, kv_heads),
        grid_names=("job", "kv_head"),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
    )(plan, batch.page_tables, queries, rearrange(pool, "p kv two t d -> (p kv two) t d"))
    heads_and_rows = (jnp.arange(kv_heads)[:, None], rows[:, :, None])
    merged = merge_splits(
        partials[heads_and_rows],
        jnp.where(written[:, :, None], log_totals[heads_and_rows], -jnp.inf),
        None if sinks is None else sinks.reshape(kv_heads, group),
    )
    return rearrange(merged, "t kv group d -> t (kv group) d")


def _kernel(
    plan: JobPlan,
    tables: Ref,
    queries: Ref,
    pool: Ref,
    partials: Ref,
    log_totals: Ref,
    staged_queries: Ref,
    keys: Ring,
    values: Ring,
    last_values_filled: Ref,
    turns: Ref,
    *,
    scale: float,
) -> None:
    job, kv_head, warpgroup = (jax.lax.axis_index(name) for name in ("job", "kv_head", "warpgroup"))
    seq, first_row, span = plan.seqs[job], plan.first_rows[job], Span(*(ref[job] for ref in plan.spans))

    def produce() -> None:
        plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")
        _produce(span, tables.at[seq], pool, kv_head, len(queries), keys, values, last_values_filled)

    def consume() -> None:
        plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
        row, q = warpgroup * ROWS, staged_queries.at[warpgroup]
        tiles.stage_queries(queries.at[kv_head], first_row + row, q)
        firsts, lasts = (bounds.at[job, pl.ds(row, ROWS)] for bounds in (plan.firsts, plan.lasts))
        softmax = _consume(span, q, firsts, lasts, keys, values, turns, warpgroup, scale)
        rows = pl.ds(job * TILE_ROWS + row, ROWS)
        partials[kv_head, rows], log_totals[kv_head, rows] = softmax.result(), softmax.log_total()

    pl.when(span.steps > 0)(lambda: jax.lax.cond(warpgroup < CONSUMERS, consume, produce))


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
    stages, step_keys, _ = keys.stages.shape

    def fetch(step: Array, values_filled: Ref) -> None:
        stage, position = jax.lax.rem(step, stages), span.start + step * step_keys
        # A step that runs past the last page takes that page again, and all of it counts as stale.
        positions = [jnp.minimum(position + row, span.last) for row in range(0, step_keys, PAGE_SIZE)]
        pages = [table[jax.lax.div(position, PAGE_SIZE)] for position in positions]
        for half, (ring, filled) in enumerate([(keys, keys.filled.at[stage]), (values, values_filled)]):
            pl.when(step >= stages)(functools.partial(plgpu.barrier_wait, ring.emptied.at[stage]))
            for i, page in enumerate(pages):
                source = pool.at[(page * kv_heads + kv_head) * 2 + half]
                plgpu.copy_gmem_to_smem(
                    source, ring.stages.at[stage, pl.ds(i * PAGE_SIZE, PAGE_SIZE)], filled
                )

    last_step = span.steps - 1
    pl.loop(0, last_step)(lambda step: fetch(step, values.filled.at[jax.lax.rem(step, stages)]))

    # The last values report here, and are handed on once their stale rows are gone.
    fetch(last_step, last_values_filled)
    plgpu.barrier_wait(last_values_filled)
    stage, live = jax.lax.rem(last_step, stages), span.last + 1 - span.start - last_step * step_keys
    for row in range(0, step_keys, PAGE_SIZE):
        erase = functools.partial(
            tiles.erase_stale, values.stages.at[stage, pl.ds(row, PAGE_SIZE)], live - row
        )
        pl.when(live < row + PAGE_SIZE)(erase)
        plgpu.barrier_arrive(values.filled.at[stage])


def _consume(
    span: Span, q: Ref, firsts: Ref, lasts: Ref, keys: Ring, values: Ring, turns: Ref, me: Array, scale: float
) -> Softmax:
    first, last = (tiles.load(bounds, tiles.COLUMN) for bounds in (firsts, lasts))
    # Neither bound falls from row to row, so every row sees what lies between these two.
    latest_first, earliest_last = firsts[ROWS - 1], lasts[0]
    stages, step_keys, _ = keys.stages.shape

    def add_step(step: Array, softmax: Softmax) -> Softmax:
        stage, position = jax.lax.rem(step, stages), span.start + step * step_keys
        partly_hidden = (position < latest_first) | (position + step_keys - 1 > earliest_last)

        def release(ring: Ring) -> None:
            # Only a stage that will be filled again is released, so every phase of a barrier is awaited.
            pl.when(step + stages < span.steps)(lambda: plgpu.barrier_arrive(ring.emptied.at[stage]))

        plgpu.barrier_wait(keys.filled.at[stage])
        scores = tiles.score(q, keys.stages.at[stage], partly_hidden, first - position, last - position)
        release(keys)
        # Consumer 0 has the first turn unasked, and consumer 1 keeps the last.
        pl.when(step + me > 0)(lambda: plgpu.barrier_wait(turns.at[me]))
        softmax, weights = softmax.weigh(scores, scale)
        plgpu.barrier_wait(values.filled.at[stage])
        pl.when(step + me < span.steps)(lambda: plgpu.barrier_arrive(turns.at[1 - me]))
        softmax = softmax.mix(weights, values.stages.at[stage])
        release(values)
        return softmax

    return jax.lax.fori_loop(0, span.steps, add_step, Softmax.empty(q.shape[1]))
