"""Samples tokens from logits, on the device. Each function runs under `shard_map`.

Probabilities are whole numbers here and a token is drawn by one given number, so a row's token depends on
nothing but its logits and its own settings.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt8

from infire_jax.contracts.engine import MAX_TOP_LOGPROBS
from infire_jax.kernels.repeatable import settled, total
from infire_jax.runner import selection
from infire_jax.runner.inputs import CERTAINTY
from infire_sharding import Axis

BROKEN = -1  # in place of a token, where the model gave NaN or infinity
BLOCK = 256  # tokens


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SamplingBatch:
    """Each row's settings for the sampler."""

    temperature: Any  # 0 is greedy
    top_k: Any  # 0 is off
    top_p: Any  # of CERTAINTY
    min_p: Any
    uniform: Any  # in [0, 1)

    @classmethod
    def unpacked(cls, words: Int[Array, "5 rows"]) -> "SamplingBatch":
        floats = words.view(jnp.float32)
        return cls(floats[0], words[1], words[2], floats[3], floats[4])


def finish_step(
    vocab: Axis,
    logits: Float[Array, "rows local"],
    draws: SamplingBatch,
    wanted: Bool[Array, " 2"],
    changes: Int[Array, "4 entries"],
    allowed: UInt8[Array, "rows bytes"],
) -> tuple[Int[Array, " rows"], tuple[Array, Array, Array]]:
    """Adjust, sample and score in one program for a GPU. `wanted` says whether to adjust, and to score.

    The branches are nodes of the program's graph, and the card takes them by itself.
    """
    raw, whole = vocab.gather(logits), Axis(vocab.size)  # first, so that no branch holds a collective
    logits = jax.lax.cond(wanted[0], lambda: adjust(whole, raw, changes, allowed), lambda: raw)
    tokens = sample(logits, draws, on_cpu=False)
    top = len(raw), min(MAX_TOP_LOGPROBS, vocab.size)
    blank = jnp.zeros(len(raw)), jnp.zeros(top, jnp.int32), jnp.zeros(top)
    return tokens, jax.lax.cond(wanted[1], lambda: score(whole, raw, tokens, on_cpu=False), lambda: blank)


def adjust(
    vocab: Axis,
    logits: Float[Array, "rows local"],
    changes: Int[Array, "4 entries"],
    allowed: UInt8[Array, "rows bytes"],
) -> Float[Array, "rows local"]:
    """Apply penalties and biases, and ban each token whose bit is not set.

    An entry has a row, an id, and the float32 bits of a repetition penalty and then of a bias. No logit
    occurs twice, and unused entries have a row beyond the last.
    """
    local, (repetition, bias) = changes[1] - vocab.shard() * vocab.local, changes[2:].view(jnp.float32)
    entries = logits.at[changes[0], jnp.where(local < 0, vocab.local, local)]
    old, largest = entries.get(mode="clip"), jnp.finfo(jnp.float32).max / 4
    penalised = jnp.where(old > 0, old / repetition, old * repetition)
    logits = entries.set(jnp.clip(penalised, -largest, largest) + bias, mode="drop")
    bits = jnp.unpackbits(allowed, axis=-1, count=vocab.local * vocab.ways, bitorder="little")
    own = jax.lax.dynamic_slice_in_dim(bits, vocab.shard() * vocab.local, vocab.local, axis=-1)
    return jnp.where(own == 1, logits, logits - jnp.inf)  # a NaN stays, so that no mask hides a broken model


def greedy(vocab: Axis, logits: Float[Array, "rows local"]) -> Int[Array, " rows"]:
    """Each row's likeliest token; the lowest id wins a tie. Devices exchange only their best."""
    # Two plain reductions, which the CPU does several times faster than one argmax.
    peak = jnp.where(jnp.isnan(logits), jnp.inf, logits).max(-1, keepdims=True)
    best = jnp.where(logits == peak, jnp.arange(vocab.local), vocab.local).min(-1, keepdims=True)
    peaks = vocab.stack(peak)[..., 0]
    ids = vocab.stack(best + vocab.shard() * vocab.local)[..., 0]
    tokens = jnp.take_along_axis(ids, jnp.argmax(peaks, axis=-1, keepdims=True), axis=-1)[:, 0]
    return jnp.where(jnp.isfinite(peaks).any(-1) & (peaks < jnp.inf).all(-1), tokens, BROKEN)


def sample(logits: Float[Array, "rows n"], draws: SamplingBatch, *, on_cpu: bool) -> Int[Array, " rows"]:
    """Draw tokens under temperature, then top-k, top-p and min-p. Tokens that tie at a cut are all kept."""
    best, warm = greedy(Axis(logits.shape[1]), logits), draws.temperature > 0
    gap = jnp.abs(logits.max(-1, keepdims=True) - logits)
    rank = jax.lax.bitcast_convert_type(gap, jnp.int32)  # orders as the gap does
    temperature = jnp.maximum(draws.temperature, jnp.finfo(jnp.float32).tiny)
    weights = jnp.exp(-gap / temperature[:, None])
    search = selection.search_by_bits if on_cpu else selection.search_by_digits

    def cut(values: Array, counted: Array, target: Array, active: Array) -> Array:
        limit = jax.lax.cond(active.any(), lambda: search(rank, counted, target), lambda: target)
        return jnp.where(active[:, None] & (rank > limit[:, None]), 0, values)

    weights = cut(weights, jnp.ones_like(rank), draws.top_k, warm & (draws.top_k > 0))
    mass = jnp.round(settled(weights / total(weights)) * CERTAINTY).astype(jnp.int32)
    mass = cut(mass, mass, draws.top_p, warm & (draws.top_p < CERTAINTY))
    mass = jnp.where(weights >= draws.min_p[:, None], mass, 0)
    return jnp.where(warm & (best != BROKEN), draw(mass, draws.uniform), best)


def draw(mass: Int[Array, "rows n"], uniform: Float[Array, " rows"]) -> Int[Array, " rows"]:
    """The first token up to which the mass exceeds that share of it all: its block, and then its place."""
    blocks = jnp.pad(mass, ((0, 0), (0, -mass.shape[1] % BLOCK))).reshape(len(mass), -1, BLOCK)
    sums = blocks.sum(-1)
    kept = sums.sum(-1, keepdims=True)
    target = jnp.minimum((uniform[:, None] * kept).astype(jnp.int32) + 1, kept)
    before = sums.cumsum(-1) < target
    block, target = before.sum(-1), target - jnp.where(before, sums, 0).sum(-1, keepdims=True)
    return block * BLOCK + (blocks[jnp.arange(len(mass)), block].cumsum(-1) < target).sum(-1)


def score(
    vocab: Axis, logits: Float[Array, "rows local"], tokens: Int[Array, " _"], *, on_cpu: bool
) -> tuple[Float[Array, " rows"], Int[Array, "rows top"], Float[Array, "rows top"]]:
    """The log-probability of each row's token, and the likeliest tokens with theirs."""
    logits = vocab.gather(logits)
    peak = logits.max(-1, keepdims=True)
    normaliser = settled(jnp.log(total(jnp.exp(logits - peak))))
    top, ids = (jax.lax.top_k if on_cpu else selection.largest)(logits, min(MAX_TOP_LOGPROBS, vocab.size))
    chosen = jnp.take_along_axis(logits, tokens[: len(logits), None], axis=-1)
    return (chosen - peak - normaliser)[:, 0], ids, top - peak - normaliser
