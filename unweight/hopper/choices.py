"""The ways to multiply a matrix at a batch size: which kernel, and with what tiles.

The defaults follow from the card's limits by arithmetic. None has been timed on a GPU.
"""

import dataclasses
import itertools
import math
from typing import TypeAlias

from unweight.hopper.readers import READERS
from unweight.layouts.fragments import LINE_WORDS, TILE, TILE_LINES, count_tiles
from unweight.layouts.int4_fragments import SPAN_TILES, Int4Fragments, span_bytes
from unweight.packed import Shape, Stack

MULTIPROCESSORS = 132  # of an H100 SXM or an H200
SHARED_BYTES = 228 << 10  # of a multiprocessor
BLOCK_OVERHEAD = 2 << 10  # CUDA keeps 1 KiB of it for each block, and the barriers need a little
MOST_STAGES = 8
LEAST_TILES = 8  # a split with fewer spends more on starting and storing than on its weights
SMALL_TOKENS = 32  # beyond this, a block that does not share `x` fetches more of it than of weights
FUSED_TOKENS = 2048  # beyond this, an expansion costs under a tenth of the matmul that follows it
SCRATCH_WEIGHTS = 1 << 27  # the most that an expansion writes at a time: 256 MiB
OCTET = 8  # rows of `x`: wgmma and the swizzle take them in eights
MOST_SHARDS = 8  # of a layer's experts, so a stack may get only an eighth of the rows
LARGEST_CLUSTER = 4  # blocks; two to a multiprocessor, larger ones might not all find room at once
PARTIAL_BYTES = 16 << 20  # the most that a stack's partial sums take, so that they stay in the L2 cache
RAGGED_WIDTH = TILE + 8  # of a tile that is not swizzled: so its rows begin in different banks


@dataclasses.dataclass(frozen=True)
class SmallBatch:
    """Tiles for few tokens.

    A block is one warpgroup, with `tiles` a copy and `stages` copies in flight. A strip has `splits` blocks.
    """

    tiles: int
    stages: int
    splits: int

    def padded(self, tokens: int) -> int:
        return _round_up(tokens, 8)

    def tiles_per_warpgroup(self, strip_tiles: int) -> float:
        return strip_tiles / self.splits

    def stage_bytes(self, tokens: int) -> int:
        return self.tiles * _bytes(1, self.padded(tokens))

    def can_round(self) -> bool:
        """Whether the kernel can add up its splits, and so round the result. They then form a cluster."""
        return self.splits <= LARGEST_CLUSTER

    def suits(self, shape: Shape, tokens: int) -> bool:
        tiles = count_tiles(shape)[1]
        return (
            1 <= self.tiles <= 4
            and tiles % self.tiles == 0
            and 1 <= self.splits <= tiles // self.tiles
            and tokens <= 2 * SMALL_TOKENS
            and 1 <= self.stages <= _stages(self.stage_bytes(tokens), blocks=1)
        )


@dataclasses.dataclass(frozen=True)
class LargeBatch:
    """Tiles for many tokens: a block takes `strips` strips and up to `tokens` tokens. See `SmallBatch`."""

    strips: int
    tokens: int
    stages: int
    splits: int

    def padded(self, tokens: int) -> int:
        """The tokens, padded to equal batches of which each warpgroup fetches whole groups of 8."""
        return _round_up(tokens, _divide_up(tokens, self.tokens) * self.strips * 8)

    def tiles_per_warpgroup(self, strip_tiles: int) -> float:
        return strip_tiles / self.splits

    def stage_bytes(self, tokens: int) -> int:
        return _bytes(self.strips, min(self.tokens, self.padded(tokens)))

    def can_round(self) -> bool:
        return self.splits == 1 and self.stages >= self.strips  # each strip leaves through a stage

    def suits(self, shape: Shape, tokens: int) -> bool:
        most_tokens = {2: 256, 4: 64}.get(self.strips, 0)  # what the registers of a multiprocessor hold
        return (
            0 < self.tokens <= most_tokens
            and self.tokens % (8 * self.strips) == 0
            and 1 <= self.splits <= count_tiles(shape)[1]
            and 2 <= self.stages <= _stages(self.stage_bytes(tokens), blocks=1)
        )


@dataclasses.dataclass(frozen=True)
class Expand:
    """Expand `strips` strips at a time into scratch, and hand them to XLA's matmul."""

    strips: int

    def padded(self, tokens: int) -> int:
        return tokens

    @staticmethod
    def tiles_per_warpgroup(strip_tiles: int) -> int:
        # Few, since a block has no pipeline: a multiprocessor hides the waits by holding many.
        return max(size for size in (1, 2, 3, 4) if strip_tiles % size == 0)

    def can_round(self) -> bool:
        return False

    def suits(self, shape: Shape, tokens: int) -> bool:
        return self.strips >= 1


Choice: TypeAlias = SmallBatch | LargeBatch | Expand


@dataclasses.dataclass(frozen=True)
class Grouped:
    """Tiles for a stack.

    A block takes `strips` strips and `tokens` rows, in up to `splits` shares of columns.
    """

    strips: int
    tokens: int
    tiles: int
    stages: int
    splits: int
    blocks: int = MULTIPROCESSORS

    def most_batches(self, rows: int, count: int) -> int:
        # A member has another batch only after a full one, of which up to seven rows are not its own.
        further = (rows - 1) // max(self.tokens - OCTET + 1, OCTET)
        return min(count + further, rows)


def grouped(stack: Stack, rows: int) -> Grouped:
    """A stack's default. A batch holds nearly any group of randomly routed rows, so each is rebuilt once."""
    mean = rows / stack.count
    wanted = min(mean + 2 * math.sqrt(mean) + (OCTET - 1) / 2, rows)
    int4, reader = isinstance(stack.layout, Int4Fragments), READERS.get(type(stack.layout))
    tokens = min(bucket(math.ceil(wanted)), 64 if int4 else 128)
    matrix_strips, matrix_tiles = count_tiles(stack.shape)
    strips = min(4 if tokens <= 64 else 3, matrix_strips)  # what the registers of a multiprocessor hold
    if int4:
        tiles, step_bytes = SPAN_TILES, span_bytes(stack.compressed)
    elif reader:
        most = reader.step_tiles if tokens <= SMALL_TOKENS else 1
        tiles = max(size for size in range(1, most + 1) if matrix_tiles % size == 0)
        step_bytes = tiles * reader.tile_bytes()
    else:
        tiles, step_bytes = 1, TILE * (RAGGED_WIDTH if is_ragged(stack.shape) else TILE) * 2
    stages = _stages(strips * step_bytes + tiles * _bytes(0, tokens), blocks=1)
    # The schedule picks the splits of each call. Allow those that would fill the card if few were chosen.
    fewest_members = _divide_up(min(_divide_up(rows, MOST_SHARDS), stack.count), 2)
    filling = _divide_up(2 * MULTIPROCESSORS, fewest_members * _divide_up(matrix_strips, strips))
    splits = min(filling, PARTIAL_BYTES // (4 * rows * stack.shape[0]))
    return Grouped(strips, tokens, tiles, stages, _splits(splits, matrix_tiles))


def is_ragged(shape: Shape) -> bool:
    """Whether a dense matrix ends inside a unit of the swizzle."""
    return bool(shape[0] % OCTET or shape[1] % TILE)


def count_steps(shape: Shape, tiles: int) -> int:
    return _divide_up(shape[1], tiles * TILE)


def bucket(tokens: int) -> int:
    """The batch size whose choice serves `tokens`: a power of two, from 8."""
    return max(8, 1 << (tokens - 1).bit_length())


def default(shape: Shape, tokens: int) -> Choice:
    tokens = bucket(tokens)
    if tokens <= SMALL_TOKENS:
        tiles = next(size for size in (2, 3, 1) if count_tiles(shape)[1] % size == 0)
        return _small_batch(shape, tokens, tiles, blocks=2)
    if tokens <= FUSED_TOKENS:
        # The widest batch rebuilds least, but only if it leaves work for nearly every multiprocessor.
        blocks = _divide_up(count_tiles(shape)[0], 2) * (tokens // 256)
        return _large_batch(shape, tokens, 2, min(tokens, 256 if 4 * blocks >= 3 * MULTIPROCESSORS else 128))
    return _expand(shape, SCRATCH_WEIGHTS)


def candidates(shape: Shape, tokens: int) -> tuple[Choice, ...]:
    """The choices worth timing for the bucket of `tokens`, the default first."""
    tokens = bucket(tokens)
    found = [default(shape, tokens)]
    found += [_small_batch(shape, tokens, *sizes) for sizes in itertools.product((1, 2, 3, 4), (1, 2, 3, 4))]
    for strips, batch in itertools.product((2, 4), (16, 32, 64, 128, 256)):
        if tokens >= 16 and min(tokens // 4, 128) <= batch <= tokens:
            split = _large_batch(shape, tokens, strips, batch)
            found += [split, dataclasses.replace(split, splits=_divide_up(split.splits, 2))]
    if tokens >= 128:
        found += [_expand(shape, SCRATCH_WEIGHTS), _expand(shape, SCRATCH_WEIGHTS // 8)]  # the second fits L2
    return tuple(choice for choice in dict.fromkeys(found) if choice.suits(shape, tokens))


def _small_batch(shape: Shape, tokens: int, tiles: int, blocks: int) -> SmallBatch:
    """Split for about `blocks` blocks a multiprocessor, and let all be resident at once, up to four."""
    strips, strip_tiles = count_tiles(shape)
    splits = _splits(round(blocks * MULTIPROCESSORS / strips), strip_tiles)
    resident = min(_divide_up(strips * splits, MULTIPROCESSORS), 4)
    stages = max(_stages(tiles * _bytes(1, tokens), resident), 2)
    return SmallBatch(tiles, min(stages, max(strip_tiles // tiles // splits, 1)), splits)


def _large_batch(shape: Shape, tokens: int, strips: int, batch: int) -> LargeBatch:
    """Split to give every multiprocessor a block, and a second only where the partial sums stay small."""
    matrix_strips, tiles = count_tiles(shape)
    blocks = _divide_up(matrix_strips, strips) * _divide_up(tokens, batch)
    most_resident = 2 if strips == 2 and batch <= 64 else 1  # by their registers
    cheap = shape[1] // (16 * tokens)  # so many partial sums, written and read, are a third of the weights
    splits = max(MULTIPROCESSORS // blocks, min(most_resident * MULTIPROCESSORS // blocks, cheap))
    splits = _splits(splits, tiles)
    resident = min(_divide_up(blocks * splits, MULTIPROCESSORS), most_resident)
    return LargeBatch(strips, batch, _stages(_bytes(strips, batch), resident), splits)


def transposed(shape: Shape) -> Expand:
    """The choice for gradients, which have no fused kernel."""
    return _expand(shape, SCRATCH_WEIGHTS)


def _expand(shape: Shape, weights: int) -> Expand:
    strips, tiles = count_tiles(shape)
    return Expand(_divide_up(strips, _divide_up(strips * tiles * TILE * TILE, weights)))


def _splits(wanted: int, tiles: int) -> int:
    return max(min(wanted, tiles // LEAST_TILES), 1)


def _stages(stage_bytes: int, blocks: int) -> int:
    """The deepest ring with which `blocks` blocks fit a multiprocessor."""
    return min((SHARED_BYTES // blocks - BLOCK_OVERHEAD) // stage_bytes, MOST_STAGES)


def _bytes(strips: int, tokens: int) -> int:
    """The bytes of one tile of each strip, and of the tokens' columns that meet them.

    The tiles are those of 12 bits a weight, the largest, so that a choice suits a shape in every format.
    """
    return strips * TILE_LINES * LINE_WORDS * 4 + tokens * TILE * 2


def _divide_up(count: int, size: int) -> int:
    return -(-count // size)


def _round_up(count: int, size: int) -> int:
    return _divide_up(count, size) * size
