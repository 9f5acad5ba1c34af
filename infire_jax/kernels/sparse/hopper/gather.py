"""Fills a stage of the latent kernel with chosen rows of the pool.

Hopper's copy engine cannot gather, so a warpgroup's threads copy the rows in pieces of 16 bytes with
`cp.async`, each to where the engine would have put it. The interpreter cannot run that, and indexes the pool.
"""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm
from jaxtyping import Array, Int

from infire_jax.kernels.attention.hopper import tiles
from infire_jax.kernels.attention.hopper.latent import PageReader
from infire_jax.kernels.attention.hopper.tiles import COLUMN, PAGE_SIZE, TILE, Ref
from infire_jax.kernels.sparse.hopper.threads import elements

PIECE_BYTES = 16
PIECES = 8  # in a row of a swizzled tile, which has 8 rows too
READ_ONLY: dict[str, Any] = (
    {"write": False} if hasattr(plgpu.RefType, "write") else {}
)  # older JAX has no flag
Grid = TypeVar("Grid", Array, np.ndarray)


@dataclasses.dataclass(frozen=True)
class RowReader(PageReader):
    """An entry of its table is the slots of a page's worth of tokens."""

    interpret: bool

    def look_up(self, table: Ref, entry: Int[Array, ""]) -> Int[Array, " rows"]:
        return tiles.load(table.at[entry], COLUMN)

    def fetch(self, pool: Ref, found: Int[Array, " rows"], stage: Ref, filled: Ref) -> None:
        dim = stage.shape[1]
        if self.interpret:
            stage[...] = pool[...].reshape(-1, dim)[found]
            return
        shape, row_pieces = (PAGE_SIZE, PIECES), dim * stage.dtype.itemsize // PIECE_BYTES
        row, column = (plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=TILE) for axis in (0, 1))
        swizzled = plgpu.RefType(tiles.swizzled(stage.shape, stage.dtype).transforms)

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(**READ_ONLY), swizzled, TILE, TILE, TILE))
        def copy(_: Any, pool: Any, stage: Any, *grids: Any) -> None:
            wide = ir.IntegerType.get_signless(64)  # a pool can have more pieces than 32 bits count
            source = llvm.addrspacecast(llvm.PointerType.get(1), mgpu.utils.memref_ptr(pool))
            target = mgpu.utils.memref_ptr(stage)
            for slot, piece, place in zip(*map(elements, grids), strict=True):
                start = arith.muli(arith.extui(wide, slot), mgpu.c(row_pieces, wide))
                own = _after(source, arith.addi(start, arith.extui(wide, piece))), _after(target, place)
                for tile in range(row_pieces // PIECES):
                    to, start = _after(own[1], tile * PIECES * PIECES), _after(own[0], tile * PIECES)
                    nvvm.cp_async_shared_global(to, start, PIECE_BYTES, nvvm.LoadCacheModifierKind.CG)
            nvvm.cp_async_commit_group()

        slots = plgpu.layout_cast(jax.lax.broadcast_in_dim(found, shape, (0,)), TILE)
        copy(pool, stage, slots, *pieces_of(row, column, row_pieces))

    def complete(self, filled: Ref) -> None:
        @plgpu.inline_mgpu()
        def await_copies(_: Any) -> None:
            nvvm.cp_async_wait_group(0)

        if not self.interpret:
            await_copies()
        plgpu.commit_smem()  # wgmma sees these copies, as it does ordinary stores, only after a fence
        plgpu.barrier_arrive(filled)


def pieces_of(row: Grid, column: Grid, row_pieces: int) -> tuple[Grid, Grid]:
    """Which piece of its row's first tile each entry of a grid copies, and the place of that in the stage.

    A thread holds two adjacent columns. In one copy, four threads read 64 adjacent bytes of a row, and odd
    rows take the other half, so that two rows' writes fall into different banks.
    """
    piece = (column >> 1) + ((column ^ row) & 1) * (PIECES // 2)
    within = row & (PIECES - 1)
    return piece, (row - within) * row_pieces + within * PIECES + (piece ^ within)


def _after(pointer: Any, pieces: Any) -> Any:
    return mgpu.utils.getelementptr(pointer, [pieces], ir.IntegerType.get_signless(8 * PIECE_BYTES))
