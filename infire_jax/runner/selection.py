"""Finds cuts and the largest values in rows as long as a vocabulary, exactly and without sorting them.

Each search has a form for a GPU, with few passes over the rows and no loop, and one for a CPU, where a
loop costs nothing and compiles faster. Both give the same results.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

KEY_BITS = 31
DIGIT_BITS = 4  # that one pass decides on a GPU, whose 15 sums then take about as long as its reading
FAN_OUT = 16
FEW = 512  # values, which are ranked by comparing all pairs
LOWEST = np.iinfo(np.int32).min


def search_by_bits(
    keys: Int[Array, "rows n"], values: Int[Array, "rows n"], target: Int[Array, " rows"]
) -> Int[Array, " rows"]:
    """The least key up to which the values sum to `target`, or else the largest. No number is negative."""

    def decide(step: Array, found: Array) -> Array:
        trial = found | 1 << (KEY_BITS - 1 - step)
        return jnp.where(jnp.where(keys < trial[:, None], values, 0).sum(-1) < target, trial, found)

    return jax.lax.fori_loop(0, KEY_BITS, decide, jnp.zeros_like(target))


def search_by_digits(
    keys: Int[Array, "rows n"], values: Int[Array, "rows n"], target: Int[Array, " rows"]
) -> Int[Array, " rows"]:
    """What `search_by_bits` finds, in a fixed run of eight passes."""
    found = jnp.zeros_like(target)
    for shift in reversed(range(0, KEY_BITS, DIGIT_BITS)):
        digits = (keys - found[:, None]) >> shift
        trials = range(1, 1 << min(DIGIT_BITS, KEY_BITS - shift))
        # One reduction with many results reads the rows once, where an axis of trials would read them often.
        sums = jax.lax.reduce(
            [jnp.where(digits < trial, values, 0) for trial in trials],
            [np.int32(0)] * len(trials),
            lambda left, right: [a + b for a, b in zip(left, right, strict=True)],
            (1,),
        )
        found += sum((each < target).astype(jnp.int32) for each in sums) << shift
    return found


def largest(
    values: Float[Array, "rows n"], count: int
) -> tuple[Float[Array, "rows k"], Int[Array, "rows k"]]:
    """What `jax.lax.top_k` gives. For more than 16 values, XLA would sort the rows on a GPU."""
    bits = jax.lax.bitcast_convert_type(values, jnp.int32)
    places = _places_of_largest(jnp.where(bits < 0, bits ^ ~LOWEST, bits), count)
    return jnp.take_along_axis(values, places, axis=-1, mode="promise_in_bounds"), places


def _places_of_largest(keys: Int[Array, "rows n"], count: int) -> Int[Array, "rows k"]:
    """The largest keys lie in the blocks with the largest maxima, so each level narrows the search."""
    rows, size = keys.shape
    if size <= max(FEW, count * FAN_OUT):
        return _best_places(keys, jnp.broadcast_to(jnp.arange(size), keys.shape), count)
    blocks = jnp.pad(keys, ((0, 0), (0, -size % FAN_OUT)), constant_values=LOWEST).reshape(rows, -1, FAN_OUT)
    chosen = _places_of_largest(blocks.max(-1), count)[..., None]
    candidates = jnp.take_along_axis(blocks, chosen, axis=1, mode="promise_in_bounds")
    places = chosen * FAN_OUT + jnp.arange(FAN_OUT)
    return _best_places(candidates.reshape(rows, -1), places.reshape(rows, -1), count)


def _best_places(
    keys: Int[Array, "rows n"], places: Int[Array, "rows n"], count: int
) -> Int[Array, "rows k"]:
    """The places of the largest keys, in order. The lowest place wins a tie."""
    own, other = keys[:, :, None], keys[:, None, :]
    ranks = ((other > own) | (other == own) & (places[:, None, :] < places[:, :, None])).sum(-1)
    return jnp.where(ranks[:, None, :] == jnp.arange(count)[:, None], places[:, None, :], 0).sum(-1)
