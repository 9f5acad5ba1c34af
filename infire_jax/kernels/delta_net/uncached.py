"""Gated DeltaNet over whole sequences, with no cache. It is plain JAX, so it can be differentiated."""

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Bool, Float32, Int

from infire_jax.kernels.delta_net import rule
from infire_jax.kernels.delta_net.rule import CHUNK, DeltaShape, Weights


def over_sequences(
    shape: DeltaShape,
    weights: Weights,
    projected: Float32[Array, "rows*length width"],
    positions: Int[Array, "rows length"],
    live: Bool[Array, "rows length"],
) -> Float32[Array, "rows*length heads*value_dim"]:
    """The outputs of rows that are laid end to end. A sequence begins at each live token of position 0.

    Padding may lie anywhere, and is passed over. A backward pass keeps one state for each chunk.
    """
    rows, length = positions.shape
    latest = jax.lax.cummax(jnp.where(live, jnp.arange(length), 0), axis=1)
    before = jnp.pad(latest[:, :-1], ((0, 0), (1, 0)))[..., None]
    window = [projected[:, : shape.channels].reshape(rows, length, -1)]
    for _ in range(shape.taps - 1):
        window.insert(0, jnp.where(positions[..., None] > 0, jnp.take_along_axis(window[0], before, 1), 0))
    heads = rule.convolve(shape, weights, window)
    tokens = rule.with_gates(weights, heads, projected.reshape(rows, length, -1)).only(live)

    def in_chunks(x: Array) -> Array:
        size = min(CHUNK, length)
        padded = jnp.pad(x, [(0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 2))
        return rearrange(padded, "rows (chunks size) ... -> chunks rows size ...", size=size)

    step = jax.checkpoint(jax.vmap(rule.advance_chunk))
    empty = jnp.zeros((rows, shape.key_heads, shape.group, shape.key_dim, shape.value_dim), jnp.float32)
    chunks = jax.tree.map(in_chunks, (tokens, live & (positions == 0)))
    _, found = jax.lax.scan(lambda state, chunk: step(state, *chunk), empty, chunks)
    found = rearrange(found, "chunks rows size ... -> rows (chunks size) ...")[:, :length]
    return rule.finish(shape, weights, found.reshape(rows * length, *found.shape[2:]), projected)
