"""The delta rule for chunks of prompts, on the tensor cores.

A block takes half of the values of one head. It holds their state in registers, in float32, over a sequence's
whole run, and does `rule.advance_chunk` for 64 tokens at a time. All of it is transposed, since registers can
only be wgmma's left operand: a square tile has the earlier token for its row and the later for its column.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from infire_jax.kernels.delta_net.hopper.pool import COLUMN, DIM, HALF, ROW, TILE, Pool, Runs, launch, spread
from infire_jax.kernels.delta_net.rule import CHUNK, Tokens
from unweight.hopper.launch import divide, store_sums, swizzled
from unweight.hopper.tiles import Ref, load

# Most of a step's sequence slots may be unused, and a block for each would take longer than a short prompt.
LANES = 8  # the sequences that run side by side
SQUARE = (CHUNK, CHUNK)


class Staged(NamedTuple):
    """Shared memory: wgmma's right operands, and vectors on their way from rows to columns."""

    q: Ref
    k: Ref
    system: Ref  # this and the next are float16, for its three more bits: no entry is much above 1
    partial_inverse: Ref
    inverse: Ref
    scores: Ref
    log_decays: Ref
    running: Ref  # their sums from the chunk's start
    betas: Ref


def recur(
    tokens: Tokens, pool: Array, runs: Runs, interpret: bool
) -> tuple[Float32[Array, "tokens key_heads group 128"], Array]:
    """As `DeltaNetKernel.recur`, where all tokens are kept."""
    count, (seqs, heads) = len(tokens.q), runs.sources.shape
    lanes = min(seqs, LANES)
    # A sequence's last chunk reads on into the next one's tokens, or this padding.
    q, k, v, log_decay, beta = (jnp.pad(x.reshape(count, -1), ((0, CHUNK), (0, 0))) for x in tokens)
    staged = Staged(
        *[swizzled((CHUNK, DIM))] * 2,
        *[swizzled(SQUARE, jnp.float16)] * 2,
        *[swizzled(SQUARE)] * 2,
        *[plgpu.SMEM((CHUNK,), jnp.float32)] * 3,
    )
    found, pool = launch(
        functools.partial(_kernel, lanes=lanes),
        "delta_net_prefill",
        pool,
        (runs, Tokens(q.astype(jnp.bfloat16), k.astype(jnp.bfloat16), v, log_decay.T, beta.T)),
        interpret,
        out_type=jax.ShapeDtypeStruct((count + lanes * CHUNK, heads * DIM), jnp.float32),
        scratch_types=(staged,),
        grid=(lanes, heads, DIM // HALF),
        grid_names=("lane", "head", "half"),
    )
    return found[:count].reshape(tokens.v.shape), pool


def _kernel(pool: Pool, runs: Runs, tokens: Tokens, out: Ref, staged: Staged, *, lanes: int) -> None:
    lane, head, half = (jax.lax.axis_index(name) for name in ("lane", "head", "half"))
    key_head = divide(head, tokens.v.shape[1] // tokens.k.shape[1])[0]
    strip, spare = head * (DIM // HALF) + half, len(out) - (lane + 1) * CHUNK
    keys, values = pl.ds(key_head * DIM, DIM), pl.ds(strip * HALF, HALF)

    def add_chunk(first: Array, live: Array, state: Array) -> Array:
        rows = pl.ds(first, CHUNK)
        gates = tokens.log_decay.at[head, rows], tokens.beta.at[head, rows]
        _stage(staged, tokens.q.at[rows, keys], tokens.k.at[rows, keys], *gates, live)
        v = load(tokens.v.at[rows, values].transpose((1, 0)), plgpu.Layout.WGMMA_TRANSPOSED)
        v = jnp.where(_places((HALF, CHUNK), 1) < live, plgpu.layout_cast(v, TILE), 0)
        state, found = _advance(state, v, staged)
        # A store cannot be masked, so a last chunk goes to spare rows, from which its live ones are copied.
        store_sums(out, jnp.where(live < CHUNK, spare, first), strip, found)

        @pl.loop(0, jnp.where(live < CHUNK, live, 0))
        def _(row: Array) -> None:
            out[first + row, values] = load(out.at[spare + row, values], COLUMN)

        return state

    @pl.loop(0, divide(len(runs.kept) - lane + lanes - 1, lanes)[0])
    def _(turn: Array) -> None:
        seq = lane + turn * lanes
        start, length = runs.starts[seq], runs.starts[seq + 1] - runs.starts[seq]

        @pl.when(length > 0)
        def _() -> None:
            state = jax.lax.fori_loop(
                0,
                divide(length + CHUNK - 1, CHUNK)[0],
                lambda chunk, state: add_chunk(start + chunk * CHUNK, length - chunk * CHUNK, state),
                jnp.where(runs.fresh[seq] > 0, 0, pool.load_half(runs.sources[seq, head], half)),
            )
            pool.store_half(runs.targets[seq, head], half, state)


def _stage(staged: Staged, q: Ref, k: Ref, log_decays: Ref, betas: Ref, live: Array) -> None:
    """Fill shared memory with all that does not depend on the state. Tokens from `live` on become zeros."""
    queries, keys = load(q, TILE), jnp.where(_places((CHUNK, DIM), 0) < live, load(k, TILE), 0)
    is_live = plgpu.broadcasted_iota(jnp.int32, (CHUNK,), 0, layout=COLUMN) < live
    gates = [jnp.where(is_live, load(each, COLUMN), 0) for each in (log_decays, betas)]
    staged.q[...], staged.k[...] = queries, keys
    staged.log_decays[...], staged.betas[...] = gates
    plgpu.commit_smem()

    row, column = _places(SQUARE, 0), _places(SQUARE, 1)
    staged.running[...] = running = jnp.where(column <= row, _by_column(staged.log_decays), 0).sum(axis=1)
    decay = jnp.where(row <= column, jnp.exp(_by_column(staged.running) - spread(running, SQUARE, 0)), 0)
    staged.scores[...] = (_times(staged.k, staged.q.transpose((1, 0))) * decay).astype(jnp.bfloat16)
    system = _times(staged.k, staged.k.transpose((1, 0))) * decay * _by_column(staged.betas)
    staged.inverse[...] = _inverse(jnp.where(row < column, system, 0), staged).astype(jnp.bfloat16)
    plgpu.commit_smem()


def _inverse(system: Float32[Array, "64 64"], staged: Staged) -> Float32[Array, "64 64"]:
    """The inverse of the identity plus a strictly upper triangle, from diagonal blocks of doubling size.

    The corner of the inverse of [[A, B], [0, D]] is -inv(A) @ B @ inv(D). Unlike a series in powers of the
    triangle, that has no large terms to cancel where keys repeat.
    """
    apart = _places(SQUARE, 0) ^ _places(SQUARE, 1)  # below `size` within a diagonal block of that size
    staged.system[...] = system.astype(jnp.float16)

    def double(level: Array, inverse: Array) -> Array:
        staged.partial_inverse[...] = rounded = inverse.astype(jnp.float16)
        plgpu.commit_smem()
        corners = _times(_times(rounded, staged.system), staged.partial_inverse)
        return jnp.where(apart >> level == 1, -corners, inverse)

    pairs = jnp.where(apart == 0, 1, jnp.where(apart == 1, -system, 0))
    return jax.lax.fori_loop(1, CHUNK.bit_length() - 1, double, pairs)


def _advance(
    state: Float32[Array, "64 128"], v: Float32[Array, "64 tokens"], staged: Staged
) -> tuple[Float32[Array, "64 128"], Float32[Array, "64 tokens"]]:
    running, whole = load(staged.running, ROW), staged.running[CHUNK - 1]
    carried, left = (spread(jnp.exp(each), v.shape, 1) for each in (running, whole - running))
    rounded = state.astype(jnp.bfloat16)
    missed = _by_column(staged.betas) * (v - carried * _times(rounded, staged.k.transpose((1, 0))))
    recalled = carried * _times(rounded, staged.q.transpose((1, 0)))
    corrections = _times(missed, staged.inverse)
    found = _times(corrections, staged.scores, onto=recalled)
    return _times(corrections * left, staged.k, onto=state * jnp.exp(whole)), found


def _times(left: Float[Array, "64 k"] | Ref, right: Ref, onto: Array | None = None) -> Float32[Array, "64 n"]:
    """`onto + left @ right`, with `left` rounded as `right` is. It waits for the wgmma."""
    left = left if left.dtype == right.dtype else left.astype(right.dtype)
    if onto is not None:
        return pl.run_state(lambda sums: plgpu.wgmma(sums, left, right))(plgpu.ACC.init(onto))

    def multiply(sums: Ref) -> Array:
        plgpu.wgmma(sums, left, right)
        return sums[...]

    return pl.run_scoped(multiply, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def _places(shape: tuple[int, int], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=TILE)


def _by_column(vector: Ref) -> Float32[Array, "64 64"]:
    return spread(load(vector, ROW), SQUARE, 1)
