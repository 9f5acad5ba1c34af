"""The fused matmul for a few tokens, where only the rate at which weights arrive matters.

The weights are wgmma's left operand, which may come from registers, so they are never written back and the
batch pads to 8 tokens, not to 64. A block is one warpgroup with a share of one strip and its own ring of
copies. Several blocks fit a multiprocessor, and each computes while the others wait.
"""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from unweight.hopper import launch
from unweight.hopper.choices import SmallBatch
from unweight.hopper.tiles import Cursor, Ref, StripReader
from unweight.layouts.fragments import LINE_WORDS, TILE, TILE_LINES
from unweight.packed import Arrays


@functools.partial(jax.jit, static_argnames=("choice", "interpret"))
def matmul_small_batch(
    x: BFloat16[Array, "tokens in"], arrays: Arrays, choice: SmallBatch, interpret: bool
) -> Float32[Array, "splits tokens out"]:
    """Partial sums of `x @ w.T`, with `x` padded to whole tiles and to a multiple of 8 tokens."""
    tokens, (strips, tiles) = x.shape[0], arrays["starts"].shape
    steps, lines, columns = tiles // choice.tiles, choice.tiles * TILE_LINES, choice.tiles * TILE
    stages = min(choice.stages, steps // choice.splits)

    def body(x: Ref, matrix: dict[str, Ref], out: Ref, word_slots: Ref, x_slots: Ref, arrived: Ref) -> None:
        strip, split = launch.divide(jax.lax.axis_index("block"), choice.splits)
        first, count = launch.share(steps, choice.splits, split)

        def fetch(step: Array, slot: Array | int) -> None:
            words = matrix["words"].at[strip, pl.ds(step * lines, lines)]
            plgpu.copy_gmem_to_smem(words, word_slots.at[slot], arrived.at[slot])
            plgpu.copy_gmem_to_smem(
                x.at[:, pl.ds(step * columns, columns)], x_slots.at[slot], arrived.at[slot]
            )

        for slot in range(stages):
            fetch(first + slot, slot)
        reader = StripReader(matrix, strip, interpret)

        def accumulate(sums: Ref) -> Array:
            def multiply(step: Array, state: tuple[Array, Cursor]) -> tuple[Array, Cursor]:
                slot, cursor = state
                plgpu.barrier_wait(arrived.at[slot])
                for index, planes in enumerate(reader.load(word_slots.at[slot])):
                    weights, cursor = reader.rebuild(planes, step * choice.tiles + index, cursor)
                    plgpu.wgmma(
                        sums, weights, x_slots.at[slot, :, pl.ds(index * TILE, TILE)].transpose((1, 0))
                    )
                # The tensor cores read the slot until this wait, which speaks only for its own warp.
                plgpu.wgmma_wait(0)

                @pl.when(step + stages < first + count)
                def refill() -> None:
                    plgpu.commit_smem()  # a proxy fence and a barrier: all four warps have left the slot
                    fetch(step + stages, slot)

                return launch.next_slot(slot, stages), cursor

            jax.lax.fori_loop(
                first, first + count, multiply, (jnp.int32(0), reader.seek(first * choice.tiles))
            )
            return sums[...]

        launch.store_sums(
            out.at[split], 0, strip, pl.run_scoped(accumulate, plgpu.ACC((TILE, tokens), jnp.float32))
        )

    return launch.kernel(
        body,
        "matmul_small_batch",
        strips * choice.splits,
        interpret,
        out_type=jax.ShapeDtypeStruct((choice.splits, tokens, strips * TILE), jnp.float32),
        scratch_types=[
            plgpu.SMEM((stages, lines, LINE_WORDS), jnp.uint32),
            launch.swizzled((stages, tokens, columns)),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
        ],
    )(x, arrays)
