"""The indexer's scores of paged keys.

A block takes a few adjacent tokens of one sequence and a run of its pages. A page is wgmma's left operand,
held in registers while each token's heads are the right one, so the sum over heads stays within a row.
"""

import jax
import jax.numpy as jnp
from einops import rearrange
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from infire_jax.kernels.attention.hopper import tiles
from infire_jax.kernels.attention.hopper.jobs import Span, plan_decode, plan_prefill
from infire_jax.kernels.attention.hopper.tiles import PAGE_SIZE, Ref
from infire_jax.kernels.attention.paged import Batch

HEADS, DIMS = (8, 16, 32, 64), (64, 128)
QUERY_ROWS = 256  # the tokens of a block in prefill, times their heads: two such blocks fit a multiprocessor
STAGES = 2
JOBS_PER_MULTIPROCESSOR = 4


def score(
    q: Float[Array, "tokens heads dim"],
    weights: Float[Array, "tokens heads"],
    pool: Float[Array, "pages 1 1 page_size dim"],
    batch: Batch,
    width: int,
    top_k: int,
    multiprocessors: int,
    interpret: bool,
) -> Float[Array, "tokens width"]:
    """Each token's scores up to its own position, if it has over `top_k` keys. All else may be anything."""
    tokens, heads, dim = q.shape
    firsts, at_once = jnp.zeros_like(batch.positions), JOBS_PER_MULTIPROCESSOR * multiprocessors
    if batch.decode:
        size, plan = 1, plan_decode(batch, firsts, 1, at_once)[0]
    else:
        size = QUERY_ROWS // heads
        plan = plan_prefill(batch, firsts, 1, at_once, size, PAGE_SIZE)[0]
    spans = plan.spans._replace(steps=jnp.where(plan.lasts[:, -1] >= top_k, plan.spans.steps, 0))
    counts = jnp.minimum(batch.starts[plan.seqs + 1] - plan.first_rows, size)
    return tiles.launch(
        _kernel,
        "index_scores",
        interpret,
        out_type=jax.ShapeDtypeStruct((tokens, width), jnp.float32),
        scratch_types=(
            tiles.swizzled((size, heads, dim), pool.dtype),
            plgpu.Barrier(),
            tiles.swizzled((STAGES, PAGE_SIZE, dim), pool.dtype),
            plgpu.Barrier(num_barriers=STAGES),
        ),
        grid=(len(plan.seqs),),
        grid_names=("job",),
    )(
        (plan.seqs, plan.first_rows, counts),
        spans,
        batch.page_tables,
        jnp.pad(q, ((0, size - 1), (0, 0), (0, 0))),  # the last block copies as many tokens as any other
        weights,
        rearrange(pool, "p 1 1 t d -> p t d"),
    )


def _kernel(
    owners: tuple[Ref, Ref, Ref],
    spans: Span,
    tables: Ref,
    queries: Ref,
    weights: Ref,
    pool: Ref,
    scores: Ref,
    q: Ref,
    copied: Ref,
    stages: Ref,
    filled: Ref,
) -> None:
    job = jax.lax.axis_index("job")
    sequence, first, count = (ref[job] for ref in owners)
    span = Span(*(ref[job] for ref in spans))

    def look_up(step: Array) -> Array:
        return tables[sequence, jax.lax.div(span.start, PAGE_SIZE) + jnp.minimum(step, span.steps - 1)]

    def fetch(page: Array, stage: Array) -> None:
        plgpu.copy_gmem_to_smem(pool.at[page], stages.at[stage], filled.at[stage])

    def score_page(step: Array) -> None:
        stage, coming = jax.lax.rem(step, STAGES), look_up(step + STAGES)  # early, so no copy waits for it
        plgpu.barrier_wait(filled.at[stage])
        keys = tiles.load(stages.at[stage], tiles.TILE, optimized=True)
        plgpu.commit_smem()  # every warp has read the stage before the copy engine writes it
        pl.when(step + STAGES < span.steps)(lambda: fetch(coming, stage))
        columns = pl.ds(pl.multiple_of(span.start + step * PAGE_SIZE, PAGE_SIZE), PAGE_SIZE)

        @pl.loop(0, count)
        def _(token: Int[Array, ""]) -> None:
            scores[first + token, columns] = _score(keys, q.at[token], weights.at[first + token])

    @pl.when(span.steps > 0)
    def _() -> None:
        plgpu.copy_gmem_to_smem(queries.at[pl.ds(first, q.shape[0])], q, copied)
        pl.loop(0, jnp.minimum(span.steps, STAGES))(lambda step: fetch(look_up(step), step))
        plgpu.barrier_wait(copied)
        pl.loop(0, span.steps)(score_page)


def _score(keys: Float[Array, "keys dim"], q: Ref, weights: Ref) -> Float[Array, " keys"]:
    def multiply(products: Ref) -> Array:
        plgpu.wgmma(products, keys, q.transpose((1, 0)))
        return products[...]  # waits for the wgmma

    shape = PAGE_SIZE, q.shape[0]
    gains = jax.lax.broadcast_in_dim(tiles.load(weights, tiles.TILE.reduce(0)), shape, (1,))
    return (jnp.maximum(pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32)), 0) * gains).sum(axis=1)
