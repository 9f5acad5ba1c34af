"""Gated DeltaNet on the page pool in plain JAX. It is the reference, and kernels override its steps."""

import dataclasses

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float32, Shaped

from infire_jax.kernels.attention.paged import owners_of
from infire_jax.kernels.delta_net import rule
from infire_jax.kernels.delta_net.rule import CHUNK, DeltaShape, Heads, Tokens, Weights
from infire_jax.kernels.state_pool import StateBatch, read_heads, write_heads

MATRICES, HISTORY = 0, 1  # the parts of a state, as `DeltaShape` describes them


@dataclasses.dataclass(frozen=True)
class DeltaNetKernel:
    """The reference, which runs anywhere. Every kernel keeps a state as this does, as float32 in order."""

    shape: DeltaShape

    @property
    def name(self) -> str:
        return "reference"

    def tolerance(self, decode: bool) -> float:
        """The error that rounding may give a token's outputs or a head's state, relative to their size."""
        return 1e-4

    def __call__(
        self,
        weights: Weights,
        projected: Float32[Array, "tokens width"],
        pool: Shaped[Array, "rows lanes"],
        states: StateBatch,
    ) -> tuple[Float32[Array, "tokens heads*value_dim"], Shaped[Array, "rows lanes"]]:
        """The gated outputs, and the pool with the states that `states` asks for."""
        heads, pool = self.convolve(weights, projected, pool, states)
        found, pool = self.recur(rule.with_gates(weights, heads, projected), pool, states)
        out = rule.finish(self.shape, weights, found, projected)
        return jnp.where(jnp.arange(len(out))[:, None] < states.starts[-1], out, 0), pool

    def convolve(
        self, weights: Weights, projected: Float32[Array, "tokens width"], pool: Array, states: StateBatch
    ) -> tuple[Heads, Array]:
        """The queries, keys and values, and the pool with each sequence's last inputs."""
        shape, behind, starts = self.shape, self.shape.taps - 1, states.starts
        x = projected[:, : shape.channels]
        stored = read_heads(pool, states.sources[HISTORY], shape.history_size)
        stored = rearrange(
            jnp.where(states.fresh[:, None, None], 0, stored), "s h (i c) -> (s i) h c", i=behind
        )
        parts = jnp.split(stored, [shape.key_dim, 2 * shape.key_dim], axis=-1)
        history = jnp.concatenate([part.reshape(len(part), -1) for part in parts], axis=-1)

        def inputs(seq: Array, offset: Array) -> Array:
            """A sequence's inputs so far into its run. Negative offsets are those of earlier steps."""
            here = x.at[starts[seq] + offset].get(mode="clip")
            earlier = history.at[(seq + 1) * behind + offset].get(mode="clip")
            return jnp.where(offset[..., None] >= 0, here, earlier)

        token = jnp.arange(len(x))
        owner = owners_of(starts, token)
        window = [inputs(owner, token - starts[owner] + back) for back in range(-behind, 0)]
        last = inputs(jnp.arange(len(states.kept))[:, None], states.kept[:, None] + jnp.arange(-behind, 0))
        last = rearrange(jnp.concatenate(shape.split(last), axis=-1), "s i h c -> s h (i c)")
        return rule.convolve(shape, weights, [*window, x]), write_heads(pool, states.targets[HISTORY], last)

    def recur(
        self, tokens: Tokens, pool: Array, states: StateBatch
    ) -> tuple[Float32[Array, "tokens key_heads group value_dim"], Array]:
        """What the queries find, and the pool with the new matrices. Padding may find anything."""
        sources, targets = states.sources[MATRICES], states.targets[MATRICES]
        if states.single:
            state, found = rule.advance(self._read(pool, sources, states.fresh), tokens)
            return found, write_heads(pool, targets, state.reshape(*targets.shape, -1))

        count, lengths = len(tokens.q), jnp.diff(states.starts)
        size = min(CHUNK, count)
        padded = Tokens(*(jnp.pad(x, [(0, size)] + [(0, 0)] * (x.ndim - 1)) for x in tokens))
        first_chunks = jnp.cumulative_sum(-(-lengths // size), include_initial=True)

        def add_chunk(chunk: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            state, found, pool = carry
            seq = (first_chunks[1:] <= chunk).sum()
            done = (chunk - first_chunks[seq]) * size
            start, offsets = states.starts[seq] + done, done + jnp.arange(size)
            own = Tokens(*(jax.lax.dynamic_slice_in_dim(x, start, size) for x in padded))
            before = jnp.where(done > 0, state, self._read(pool, sources[seq], states.fresh[seq]))
            state, out = rule.advance_chunk(before, own.only(offsets < lengths[seq]))
            kept = state
            if states.decode:
                kept, _ = rule.advance_chunk(before, own.only(offsets < states.kept[seq]))
            rows = jnp.where(done < states.kept[seq], targets[seq], len(pool))  # a write beyond is dropped
            # What overlaps the next sequence is written again in its turn.
            found = jax.lax.dynamic_update_slice_in_dim(found, out, start, 0)
            return state, found, write_heads(pool, rows, kept.reshape(len(rows), -1))

        state = jnp.zeros((*tokens.v.shape[1:3], self.shape.key_dim, self.shape.value_dim), jnp.float32)
        _, found, pool = jax.lax.fori_loop(
            0, first_chunks[-1], add_chunk, (state, jnp.zeros_like(padded.v), pool)
        )
        return found[:count], pool

    def _read(self, pool: Array, rows: Array, fresh: Array) -> Array:
        shape = self.shape
        stored = jnp.where(fresh[..., None, None], 0, read_heads(pool, rows, shape.matrix_size))
        return stored.reshape(*fresh.shape, shape.key_heads, shape.group, shape.key_dim, shape.value_dim)
