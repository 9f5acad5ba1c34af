"""What one warpgroup does with a tile of queries and a tile of keys and values, in any kernel."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from unweight.hopper.tiles import load

Ref: TypeAlias = Any  # Pallas has no public type for a sliced or swizzled reference

ROWS = 64  # the queries of one wgmma
PAGE_SIZE = 64  # the fewest keys that fill the 128-byte swizzle as the inner dimension of weights @ values
LOWEST = -1e30  # a peak before any key is seen; it is finite because -inf - -inf is NaN
LOG2_E = math.log2(math.e)

TILE = plgpu.Layout.WGMMA
COLUMN = plgpu.Layout.WGMMA.reduce(1)  # one value for each row of a TILE


def launch(body: Callable[..., None], name: str, interpret: bool, **options: Any) -> Callable[..., Any]:
    return plgpu.kernel(
        body,
        kernel_name=name,
        # A row lies within one warp, so its reductions need no shared memory.
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,  # type: ignore[attr-defined]
        **options,
    )


def swizzled(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """Shared memory in the order that the copy engine and the tensor cores both understand."""
    tiling = plgpu.TilingTransform((8, 128 // dtype.itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(128)))


def load_queries(queries: Ref, row: Int[Array, ""]) -> Float[Array, "rows dim"]:
    """Load queries with ordinary loads, since a swizzled copy could only start at every eighth row."""
    return load(queries.at[pl.ds(row, ROWS)], TILE)


def stage_queries(queries: Ref, row: Int[Array, ""], staged: Ref) -> None:
    """Load queries into swizzled shared memory, in pieces that take few registers."""
    for column in range(0, staged.shape[1], 128):
        columns = pl.ds(column, min(staged.shape[1], 128))
        staged[:, columns] = load_queries(queries.at[:, columns], row)
    plgpu.commit_smem()


def store_top_rows(tile: Float[Array, "rows columns"], staging: Ref, out: Ref, first_column: int = 0) -> None:
    """Start to copy the rows that `out` has. Registers cannot be cut by rows, but shared memory can."""
    width = staging.shape[1]
    for column in range(0, tile.shape[1], width):
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        staging[...] = tile[:, column : column + width]
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(
            staging.at[pl.ds(0, out.shape[0])], out.at[:, pl.ds(first_column + column, width)]
        )


def erase_stale(values: Ref, live: Int[Array, ""]) -> None:
    """Zero a page of values in shared memory from row `live` on: a weight of 0 does not hide a NaN."""
    for column in range(0, values.shape[1], 64):  # in pieces, for a warpgroup that has few registers
        piece = values.at[:, pl.ds(column, 64)]
        rows = plgpu.broadcasted_iota(jnp.int32, piece.shape, 0, layout=TILE)
        piece[...] = jnp.where(rows < live, load(piece, TILE, optimized=True), 0)
    plgpu.commit_smem()  # wgmma reads through the async proxy, which sees ordinary stores only after a fence


def score(
    queries: Float[Array, "rows dim"] | Ref,
    keys: Ref,
    partly_hidden: Bool[Array, ""],
    first: Int[Array, "*rows"],
    last: Int[Array, "*rows"],
) -> Float[Array, "rows keys"]:
    """Raw scores, -inf outside columns `first` to `last` if `partly_hidden`. `keys` is free on return."""

    def multiply(scores: Ref) -> Array:
        plgpu.wgmma(scores, queries, keys.transpose((1, 0)))
        return scores[...]  # waits for the wgmma

    def hide(scores: Array) -> Array:
        columns = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=TILE)
        seen = (columns >= _across(first, scores)) & (columns <= _across(last, scores))
        return jnp.where(seen, scores, -jnp.inf)

    scores = pl.run_scoped(multiply, plgpu.ACC((ROWS, keys.shape[0]), jnp.float32))
    return jax.lax.cond(partly_hidden, hide, lambda scores: scores, scores)


class Softmax(NamedTuple):
    """An online softmax in base 2, so that a weight costs one multiply-add and one exponential."""

    peak: Float[Array, " rows"]
    total: Float[Array, " rows"]
    out: Float[Array, "rows dim"]

    @classmethod
    def empty(cls, dim: int) -> "Softmax":
        return cls(
            plgpu.layout_cast(jnp.full(ROWS, LOWEST, jnp.float32), COLUMN),
            plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), COLUMN),
            plgpu.layout_cast(jnp.zeros((ROWS, dim), jnp.float32), TILE),
        )

    def weigh(self, scores: Float[Array, "rows keys"], scale: float) -> tuple["Softmax", Array]:
        """The state rescaled to the new peak, and the weights that `mix` has yet to apply."""
        scale *= LOG2_E
        peak = jnp.maximum(self.peak, scores.max(axis=1) * scale)
        weights = jnp.exp2(scores * scale - _across(peak, scores))
        decay = jnp.exp2(self.peak - peak)
        total = self.total * decay + weights.sum(axis=1)
        return Softmax(peak, total, self.out * _across(decay, self.out)), weights

    def follow(self, peak: Float[Array, " rows"], total: Float[Array, " rows"]) -> "Softmax":
        """The state rescaled to where another warpgroup's `weigh` has brought the same rows."""
        return Softmax(peak, total, self.out * _across(jnp.exp2(self.peak - peak), self.out))

    def mix(self, weights: Float[Array, "rows keys"] | Ref, values: Ref) -> "Softmax":
        """Add the weighted values. Both are free on return: `run_state` waits for the wgmma."""
        rounded = weights if weights.dtype == values.dtype else weights.astype(values.dtype)
        out = pl.run_state(lambda out: plgpu.wgmma(out, rounded, values))(plgpu.ACC.init(self.out))
        return self._replace(out=out)

    def result(self) -> Float[Array, "rows dim"]:
        return self.out * _across(1 / self.total, self.out)

    def log_total(self) -> Float[Array, " rows"]:
        return self.peak + jnp.log2(self.total)


def _across(column: Array, tile: Array) -> Array:
    return jax.lax.broadcast_in_dim(column, tile.shape, (0,)) if column.ndim else column
