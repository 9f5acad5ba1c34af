"""Attention for heads of 512, whose tile of results is more than the registers of one warpgroup.

A block does one job for one key head, in prefill or in decode, and two warpgroups take half of the columns
each. The leader finds the weights and passes them on through shared memory. Beside the queries there is room
for one page of keys and one of values, so each is fetched while the other is in use: the leader fetches the
keys, and the follower the values.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from infire_jax.kernels.attention.hopper import tiles
from infire_jax.kernels.attention.hopper.jobs import JobPlan, Span, merge_splits, plan_decode, plan_prefill
from infire_jax.kernels.attention.hopper.merge import merge
from infire_jax.kernels.attention.hopper.tiles import PAGE_SIZE, ROWS, Ref, Softmax
from infire_jax.kernels.attention.paged import Batch

HEAD_DIM = 512
STAGED_COLUMNS = 32  # what is left of shared memory holds so many for each warpgroup


class Factors(NamedTuple):
    """The queries and then a page of keys, in shared memory."""

    pair: Ref
    filled: Ref


class Values(NamedTuple):
    page: Ref
    filled: Ref


class Shared(NamedTuple):
    """One step of the softmax, in shared memory on its way from the leader to the follower."""

    weights: Ref
    peak: Ref
    total: Ref
    written: Ref
    mixed: Ref  # the leader is done with the values


def prefill(
    q: Float[Array, "tokens heads dim"],
    pool: Float[Array, "pages kv_heads 2 page_size dim"],
    batch: Batch,
    firsts: Int[Array, " tokens"],
    sinks: Float[Array, " heads"] | None,
    scale: float,
    multiprocessors: int,
    interpret: bool,
) -> Float[Array, "tokens heads dim"]:
    (tokens, heads, _), kv_heads = q.shape, pool.shape[1]
    group, kv_head = heads // kv_heads, jnp.arange(kv_heads)
    plan, rows, written = plan_prefill(batch, firsts, group, multiprocessors // kv_heads, ROWS, PAGE_SIZE)
    # A sequence's last tile reads on into other queries, or this padding. Rows never mix.
    queries = rearrange(q.astype(pool.dtype), "t (kv group) d -> (kv t group) d", kv=kv_heads)
    queries = jnp.pad(queries, ((0, ROWS), (0, 0)))
    first_rows = plan.first_rows[:, None] + kv_head * tokens * group
    partials, log_totals = _run(plan, first_rows, queries, pool, batch, ROWS, scale, interpret)
    places = (rows[:, :, None] // ROWS * kv_heads + kv_head[:, None], rows[:, :, None] % ROWS)
    merged = merge_splits(
        partials[places],
        jnp.where(written[:, :, None], log_totals[places], -jnp.inf),
        None if sinks is None else sinks.reshape(kv_heads, group),
    )
    return rearrange(merged, "t kv group d -> t (kv group) d")


def decode(
    queries: Float[Array, "seqs*heads+64 dim"],
    pool: Float[Array, "pages kv_heads 2 page_size dim"],
    batch: Batch,
    firsts: Int[Array, " seqs"],
    sinks: Float[Array, " heads"] | None,
    scale: float,
    multiprocessors: int,
    interpret: bool,
    dtype: np.dtype,
) -> Float[Array, "seqs heads dim"]:
    """A group fills only the top of a tile, and only those rows of results leave the block."""
    kv_heads = pool.shape[1]
    group = (len(queries) - ROWS) // (len(firsts) * kv_heads)
    plan, first_splits, counts = plan_decode(batch, firsts, group, multiprocessors // kv_heads)
    first_rows = (plan.seqs[:, None] * kv_heads + jnp.arange(kv_heads)) * group
    results = _run(plan, first_rows, queries, pool, batch, pl.cdiv(group, 8) * 8, scale, interpret)
    return merge(*results, first_splits, counts, kv_heads, group, interpret, dtype, sinks)


def _run(
    plan: JobPlan,
    first_rows: Int[Array, "jobs kv_heads"],
    queries: Float[Array, "_ dim"],
    pool: Float[Array, "pages kv_heads 2 page_size dim"],
    batch: Batch,
    rows: int,
    scale: float,
    interpret: bool,
) -> tuple[Float[Array, "jobs*kv_heads rows dim"], Float[Array, "jobs*kv_heads 64"]]:
    dim, column = pool.shape[-1], plgpu.SMEM((ROWS,), jnp.float32)
    weights = tiles.swizzled((ROWS, PAGE_SIZE), pool.dtype)
    return tiles.launch(
        functools.partial(_kernel, scale=scale),
        "attention_wide",
        interpret,
        out_type=(
            jax.ShapeDtypeStruct((first_rows.size, rows, dim), jnp.float32),
            jax.ShapeDtypeStruct((first_rows.size, ROWS), jnp.float32),
        ),
        scratch_types=(
            Factors(tiles.swizzled((2, PAGE_SIZE, dim), pool.dtype), plgpu.Barrier()),
            Values(tiles.swizzled((PAGE_SIZE, dim), pool.dtype), plgpu.Barrier()),
            tiles.swizzled((2, ROWS, STAGED_COLUMNS), np.dtype(np.float32)),
            Shared(weights, column, column, plgpu.Barrier(), plgpu.Barrier()),
        ),
        grid=first_rows.shape,
        grid_names=("job", "kv_head"),
        num_threads=2,
        thread_name="warpgroup",
    )(
        plan._replace(first_rows=first_rows),
        batch.page_tables,
        queries,
        rearrange(pool, "p kv two t d -> (p kv two) t d"),
    )


def _kernel(
    plan: JobPlan,
    tables: Ref,
    queries: Ref,
    pool: Ref,
    partials: Ref,
    log_totals: Ref,
    factors: Factors,
    values: Values,
    staging: Ref,
    shared: Shared,
    *,
    scale: float,
) -> None:
    job, kv_head, warpgroup = (jax.lax.axis_index(name) for name in ("job", "kv_head", "warpgroup"))
    kv_heads, half = plan.first_rows.shape[1], partials.shape[2] // 2
    seq, span, result = plan.seqs[job], Span(*(ref[job] for ref in plan.spans)), job * kv_heads + kv_head

    def source(part: int, step: Array | int) -> Ref:
        page = tables[seq, jax.lax.div(span.start, PAGE_SIZE) + jnp.minimum(step, span.steps - 1)]
        return pool.at[(page * kv_heads + kv_head) * 2 + part]

    def store(softmax: Softmax, side: int) -> None:
        tiles.store_top_rows(softmax.result(), staging.at[side], partials.at[result], side * half)
        plgpu.wait_smem_to_gmem(0)

    def lead() -> None:
        plgpu.copy_gmem_to_smem(source(0, 0), factors.pair.at[1], factors.filled)
        tiles.stage_queries(queries, plan.first_rows[job, kv_head], factors.pair.at[0])
        bounds = plan.firsts.at[job], plan.lasts.at[job]
        softmax = _lead(span, functools.partial(source, 0), *bounds, factors, values, shared, scale)
        log_totals[result] = softmax.log_total()
        store(softmax, 0)

    def follow() -> None:
        plgpu.copy_gmem_to_smem(source(1, 0), *values)
        store(_follow(span, functools.partial(source, 1), values, shared), 1)

    pl.when(span.steps > 0)(lambda: jax.lax.cond(warpgroup == 0, lead, follow))


def _lead(
    span: Span,
    source: Callable[[Array], Ref],
    firsts: Ref,
    lasts: Ref,
    factors: Factors,
    values: Values,
    shared: Shared,
    scale: float,
) -> Softmax:
    first, last = (tiles.load(bounds, tiles.COLUMN) for bounds in (firsts, lasts))
    # Neither bound falls from row to row, so every row sees what lies between these two.
    latest_first, earliest_last, half = firsts[ROWS - 1], lasts[0], values.page.shape[1] // 2

    def add_page(step: Array, softmax: Softmax) -> Softmax:
        position, coming = span.start + step * PAGE_SIZE, source(step + 1)  # early, so no copy waits for it
        live, unless_last = span.last + 1 - position, pl.when(step + 1 < span.steps)
        partly_hidden = (position < latest_first) | (position + PAGE_SIZE - 1 > earliest_last)
        plgpu.barrier_wait(factors.filled)
        # The compiler cannot tell that this is 0. It would else work out the addresses of all 32 wgmmas
        # before the loop, and spill them.
        zero = position >> 30
        q, keys = factors.pair.at[zero], factors.pair.at[zero + 1]
        scores = tiles.score(q, keys, partly_hidden, first - position, last - position)
        # Pallas puts a warpgroup barrier before a copy, so all four warps are done with the page.
        unless_last(lambda: plgpu.copy_gmem_to_smem(coming, keys, factors.filled))
        softmax, weights = softmax.weigh(scores, scale)
        weights = weights.astype(q.dtype)
        # The follower fetched these values once it was done with the last step, so `shared` is free too.
        plgpu.barrier_wait(values.filled)
        pl.when(live < PAGE_SIZE)(lambda: tiles.erase_stale(values.page, live))
        shared.weights[...], shared.peak[...], shared.total[...] = weights, softmax.peak, softmax.total
        plgpu.commit_smem()
        plgpu.barrier_arrive(shared.written)
        softmax = softmax.mix(weights, values.page.at[:, :half])
        unless_last(lambda: plgpu.barrier_arrive(shared.mixed))
        return softmax

    return jax.lax.fori_loop(0, span.steps, add_page, Softmax.empty(half))


def _follow(span: Span, source: Callable[[Array], Ref], values: Values, shared: Shared) -> Softmax:
    half = values.page.shape[1] // 2

    def add_page(step: Array, softmax: Softmax) -> Softmax:
        coming = source(step + 1)
        plgpu.barrier_wait(values.filled)
        plgpu.barrier_wait(shared.written)
        peak, total = (tiles.load(ref, tiles.COLUMN) for ref in (shared.peak, shared.total))
        softmax = softmax.follow(peak, total).mix(shared.weights, values.page.at[:, half:])

        @pl.when(step + 1 < span.steps)
        def _() -> None:
            plgpu.barrier_wait(shared.mixed)
            plgpu.copy_gmem_to_smem(coming, *values)

        return softmax

    return jax.lax.fori_loop(0, span.steps, add_page, Softmax.empty(half))
