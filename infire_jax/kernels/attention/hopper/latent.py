"""Attention over a latent cache, in which all heads share one key whose first `rank` numbers are the value.

A block does one job, in prefill or in decode, and each page that it fetches serves as keys and as values.
A tile of results is more than the registers of one warpgroup, so two take half of the columns each. The
leader finds the weights and passes them on through shared memory. The follower has time to fetch the pages.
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
from infire_jax.kernels.attention.hopper.jobs import JobPlan, Span, merge_splits, plan_decode, plan_prefill
from infire_jax.kernels.attention.hopper.merge import merge
from infire_jax.kernels.attention.hopper.tiles import PAGE_SIZE, ROWS, Ref, Softmax
from infire_jax.kernels.attention.paged import Batch

RANKS, ROTATED = (128, 256, 512), 64
STAGES = 2  # at rank 512, these and the queries leave a multiprocessor just enough room for `Shared`
STAGED_COLUMNS = 64


class Ring(NamedTuple):
    stages: Ref
    filled: Ref
    released: Ref  # the leader is done with a stage


class Shared(NamedTuple):
    """One step of the softmax, in shared memory on its way from the leader to the follower."""

    weights: Ref
    peak: Ref
    total: Ref
    written: Ref
    taken: Ref


class PageReader:
    """How the follower fills a stage: with a whole page, by the copy engine. Sparse attention gathers."""

    def look_up(self, table: Ref, entry: Int[Array, ""]) -> Array:
        return table[entry]

    def fetch(self, pool: Ref, found: Array, stage: Ref, filled: Ref) -> None:
        plgpu.copy_gmem_to_smem(pool.at[found], stage, filled)

    def complete(self, filled: Ref) -> None:
        """See that `filled` completes once its stage is full. The copy engine does that by itself."""


WHOLE_PAGES = PageReader()


def attend(
    q: Float[Array, "tokens heads dim"],
    pool: Float[Array, "pages 1 1 page_size dim"],
    batch: Batch,
    firsts: Int[Array, " tokens"],
    scale: float,
    rank: int,
    multiprocessors: int,
    interpret: bool,
    reader: PageReader = WHOLE_PAGES,
) -> Float[Array, "tokens heads rank"]:
    heads, dim = q.shape[1:]
    # A sequence's last tile reads on into the next one's queries, or this padding. Rows never mix.
    queries = jnp.pad(rearrange(q.astype(pool.dtype), "t h d -> (t h) d"), ((0, ROWS), (0, 0)))

    def run(plan: JobPlan) -> tuple[Float[Array, "jobs rows rank"], Float[Array, "jobs rows"]]:
        jobs, column = len(plan.seqs), plgpu.SMEM((ROWS,), jnp.float32)
        stages = tiles.swizzled((STAGES, PAGE_SIZE, dim), pool.dtype)
        weights = tiles.swizzled((ROWS, PAGE_SIZE), pool.dtype)
        return tiles.launch(
            functools.partial(_kernel, scale=scale, reader=reader),
            "attention_latent" if reader is WHOLE_PAGES else "attention_sparse",
            interpret,
            out_type=(
                jax.ShapeDtypeStruct((jobs, ROWS, rank), jnp.float32),
                jax.ShapeDtypeStruct((jobs, ROWS), jnp.float32),
            ),
            scratch_types=(
                tiles.swizzled((ROWS, dim), pool.dtype),
                Ring(stages, plgpu.Barrier(num_barriers=STAGES), plgpu.Barrier()),
                Shared(weights, column, column, plgpu.Barrier(), plgpu.Barrier()),
            ),
            grid=(jobs,),
            grid_names=("job",),
            num_threads=2,
            thread_name="warpgroup",
        )(plan, batch.page_tables, queries, rearrange(pool, "p 1 1 t d -> p t d"))

    if batch.decode:
        plan, first_splits, counts = plan_decode(batch, firsts, heads, multiprocessors)
        first_splits = jax.lax.optimization_barrier(first_splits)  # a slice would leave the CUDA graph
        merged = merge(*run(plan), first_splits, counts, pl.cdiv(heads, ROWS), min(heads, ROWS), interpret)
        return merged[:, :heads]
    plan, rows, written = plan_prefill(batch, firsts, heads, multiprocessors, ROWS, PAGE_SIZE)
    partials, log_totals = run(plan)
    return merge_splits(
        partials.reshape(-1, rank)[rows], jnp.where(written, log_totals.ravel()[rows], -jnp.inf)
    )


def _kernel(
    plan: JobPlan,
    tables: Ref,
    queries: Ref,
    pool: Ref,
    partials: Ref,
    log_totals: Ref,
    q: Ref,
    ring: Ring,
    shared: Shared,
    *,
    scale: float,
    reader: PageReader,
) -> None:
    job, half = jax.lax.axis_index("job"), partials.shape[2] // 2
    span = Span(*(ref[job] for ref in plan.spans))

    def lead() -> None:
        first_row = plan.first_rows[job]
        for column in range(0, q.shape[1], STAGED_COLUMNS):
            columns = pl.ds(column, STAGED_COLUMNS)
            q[:, columns] = tiles.load_queries(queries.at[:, columns], first_row)
        plgpu.commit_smem()
        softmax = _lead(span, q, plan.firsts.at[job], plan.lasts.at[job], ring, shared, half, scale)
        partials[job, :, :half], log_totals[job] = softmax.result(), softmax.log_total()

    def follow() -> None:
        softmax = _follow(span, tables.at[plan.seqs[job]], pool, ring, shared, half, reader)
        partials[job, :, half:] = softmax.result()

    pl.when(span.steps > 0)(lambda: jax.lax.cond(jax.lax.axis_index("warpgroup") == 0, lead, follow))


def _lead(
    span: Span, q: Ref, firsts: Ref, lasts: Ref, ring: Ring, shared: Shared, half: int, scale: float
) -> Softmax:
    first, last = (tiles.load(bounds, tiles.COLUMN) for bounds in (firsts, lasts))
    # Neither bound falls from row to row, so every row sees what lies between these two.
    latest_first, earliest_last = firsts[ROWS - 1], lasts[0]

    def add_page(step: Array, softmax: Softmax) -> Softmax:
        stage, position = jax.lax.rem(step, STAGES), span.start + step * PAGE_SIZE
        page, live = ring.stages.at[stage], span.last + 1 - position
        partly_hidden = (position < latest_first) | (position + PAGE_SIZE - 1 > earliest_last)
        plgpu.barrier_wait(ring.filled.at[stage])
        pl.when(live < PAGE_SIZE)(lambda: tiles.erase_stale(page.at[:, : 2 * half], live))
        scores = tiles.score(q, page, partly_hidden, first - position, last - position)
        softmax, weights = softmax.weigh(scores, scale)
        weights = weights.astype(page.dtype)
        pl.when(step > 0)(lambda: plgpu.barrier_wait(shared.taken))
        shared.weights[...], shared.peak[...], shared.total[...] = weights, softmax.peak, softmax.total
        plgpu.commit_smem()
        plgpu.barrier_arrive(shared.written)
        softmax = softmax.mix(weights, page.at[:, :half])
        # Only a stage that will be filled again is released, so every phase of a barrier is awaited.
        pl.when(step + STAGES < span.steps)(lambda: plgpu.barrier_arrive(ring.released))
        return softmax

    return jax.lax.fori_loop(0, span.steps, add_page, Softmax.empty(half))


def _follow(
    span: Span, table: Ref, pool: Ref, ring: Ring, shared: Shared, half: int, reader: PageReader
) -> Softmax:
    def look_up(step: Array) -> Array:
        return reader.look_up(table, jax.lax.div(span.start, PAGE_SIZE) + jnp.minimum(step, span.steps - 1))

    def fetch(found: Array, stage: Array) -> None:
        reader.fetch(pool, found, ring.stages.at[stage], ring.filled.at[stage])

    def add_page(step: Array, softmax: Softmax) -> Softmax:
        stage, coming = jax.lax.rem(step, STAGES), look_up(step + STAGES)  # early, so no copy waits for it
        plgpu.barrier_wait(ring.filled.at[stage])
        plgpu.barrier_wait(shared.written)
        peak, total = (tiles.load(ref, tiles.COLUMN) for ref in (shared.peak, shared.total))
        softmax = softmax.follow(peak, total).mix(shared.weights, ring.stages.at[stage, :, half : 2 * half])
        pl.when(step + 1 < span.steps)(lambda: reader.complete(ring.filled.at[jax.lax.rem(step + 1, STAGES)]))

        @pl.when(step + STAGES < span.steps)
        def _() -> None:
            plgpu.barrier_wait(ring.released)
            fetch(coming, stage)

        # This comes last, so that the leader cannot release two stages before the first is awaited.
        pl.when(step + 1 < span.steps)(lambda: plgpu.barrier_arrive(shared.taken))
        return softmax

    pl.loop(0, jnp.minimum(span.steps, STAGES))(lambda step: fetch(look_up(step), step))
    reader.complete(ring.filled.at[0])
    return jax.lax.fori_loop(0, span.steps, add_page, Softmax.empty(half))
