"""The arithmetic of Gated DeltaNet in plain JAX, wherever its state is kept.

For each token a head's state `S` of [key_dim, value_dim] decays, and is then corrected so that the token's
key finds more of its value. The output is what the query finds:

    S *= exp(log_decay);  S += outer(k, beta * (v - k @ S));  out = q @ S
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Bool, Float, Float32

CHUNK = 64  # the tokens that `advance_chunk` is given at a time
LENGTH_EPSILON = 1e-6  # added to the squared lengths of queries and keys

einsum = functools.partial(jnp.einsum, precision="highest")

Heads: TypeAlias = tuple[Array, Array, Array]  # queries, keys and values, as in `Tokens`


@dataclasses.dataclass(frozen=True)
class DeltaShape:
    """A layer's heads. `group` adjacent value heads share the queries and keys of one key head."""

    key_heads: int
    group: int
    key_dim: int
    value_dim: int
    taps: int  # the width of the convolution
    epsilon: float  # of the output's norm

    @property
    def heads(self) -> int:
        return self.key_heads * self.group

    @property
    def channels(self) -> int:
        """The width of all queries, then all keys, then all values."""
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def width(self) -> int:
        """The width of all projections: the channels, the output's gates, and logits of beta and decay."""
        return self.channels + self.heads * (self.value_dim + 2)

    @property
    def matrix_size(self) -> int:
        """The state of a value head, [key_dim, value_dim]."""
        return self.key_dim * self.value_dim

    @property
    def history_size(self) -> int:
        """The state of a key head: the convolution's last inputs, oldest first, each as q, k and values."""
        return (self.taps - 1) * self.channels // self.key_heads

    def split(self, x: Float[Array, "*batch channels"]) -> list[Float[Array, "*batch key_heads _"]]:
        """The queries, keys and values of each key head."""
        keys = self.key_heads * self.key_dim
        parts = jnp.split(x, [keys, 2 * keys], axis=-1)
        return [rearrange(part, "... (h d) -> ... h d", h=self.key_heads) for part in parts]


class Weights(NamedTuple):
    conv: Float[Array, "channels taps"]  # the last tap meets the token's own input
    log_rate: Float[Array, " heads"]  # of the decay; `A_log` in a checkpoint
    step_bias: Float[Array, " heads"]  # `dt_bias`
    norm: Float[Array, " value_dim"]

    def widened(self) -> "Weights":
        return Weights(*(each.astype(jnp.float32) for each in self))


class Tokens(NamedTuple):
    """The inputs of the delta rule. Queries and keys have length 1, or less for the queries' scale."""

    q: Float32[Array, "*tokens key_heads key_dim"]
    k: Float32[Array, "*tokens key_heads key_dim"]
    v: Float32[Array, "*tokens key_heads group value_dim"]
    log_decay: Float32[Array, "*tokens key_heads group"]
    beta: Float32[Array, "*tokens key_heads group"]

    def only(self, live: Bool[Array, "*tokens"]) -> "Tokens":
        """These tokens with the others as zeros, which leave a state as it is."""
        return Tokens(*(jnp.where(jnp.expand_dims(live, range(live.ndim, x.ndim)), x, 0) for x in self))


def convolve(
    shape: DeltaShape, weights: Weights, window: Sequence[Float32[Array, "*tokens channels"]]
) -> Heads:
    """The queries, keys and values, from each token's `window` of inputs, oldest first."""
    conv = weights.conv.astype(jnp.float32)
    mixed = functools.reduce(jnp.add, (x * conv[:, tap] for tap, x in enumerate(window)))
    q, k, v = shape.split(jax.nn.silu(mixed))
    q, k = (x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + LENGTH_EPSILON) for x in (q, k))
    return q * shape.key_dim**-0.5, k, v.reshape(*v.shape[:-1], shape.group, -1)


def with_gates(weights: Weights, heads: Heads, projected: Float32[Array, "*tokens width"]) -> Tokens:
    _, log_rate, step_bias, _ = weights.widened()
    strength, step = jnp.split(projected[..., -2 * len(log_rate) :], 2, axis=-1)
    log_decay, beta = -jnp.exp(log_rate) * jax.nn.softplus(step + step_bias), jax.nn.sigmoid(strength)
    return Tokens(*heads, *(each.reshape(heads[2].shape[:-1]) for each in (log_decay, beta)))


def finish(
    shape: DeltaShape,
    weights: Weights,
    found: Float32[Array, "tokens key_heads group value_dim"],
    projected: Float32[Array, "tokens width"],
) -> Float32[Array, "tokens heads*value_dim"]:
    """Normalise what each head found, and gate it."""
    found *= jax.lax.rsqrt((found * found).mean(-1, keepdims=True) + shape.epsilon)
    scaled = (found * weights.norm.astype(jnp.float32)).reshape(len(found), -1)
    return scaled * jax.nn.silu(projected[:, shape.channels : -2 * shape.heads])


def advance(
    state: Float32[Array, "*seqs key_heads group key_dim value_dim"], token: Tokens
) -> tuple[Array, Array]:
    """The states after one token each, and the outputs."""
    q, k = token.q[..., None, :, None], token.k[..., None, :, None]
    state *= jnp.exp(token.log_decay)[..., None, None]
    state += k * (token.beta[..., None] * (token.v - (k * state).sum(-2)))[..., None, :]
    return state, (q * state).sum(-2)


def advance_chunk(
    state: Float32[Array, "key_heads group key_dim value_dim"],
    tokens: Tokens,
    begins: Bool[Array, " tokens"] | None = None,
) -> tuple[Array, Float32[Array, "tokens key_heads group value_dim"]]:
    """`advance` over a few tokens, as matmuls. The state is cleared before each token that `begins`.

    A token's correction is linear in those before it, so all of them solve one triangular system.
    """
    q, k, v, log_decay, beta = tokens
    sequence = jnp.zeros(len(q), jnp.int32) if begins is None else begins.cumsum()
    seen = jnp.tril(sequence[:, None] == sequence)
    # The decay from one token to another is summed by itself. A difference of running sums would lose digits.
    between = jnp.tril(rearrange(log_decay, "i h g -> h g i 1") * jnp.ones(len(q), jnp.float32), -1)
    decay = jnp.where(seen, jnp.exp(between.cumsum(-2)), 0)
    carried = jnp.where(sequence[:, None, None] == 0, jnp.exp(log_decay.cumsum(0)), 0)[..., None]

    system = einsum("ihd,jhd->hij", k, k)[:, None] * decay * rearrange(beta, "i h g -> h g i 1")
    missed = beta[..., None] * (v - carried * einsum("ihd,hgdv->ihgv", k, state))
    corrections = jax.lax.linalg.triangular_solve(
        system, rearrange(missed, "i h g v -> h g i v"), left_side=True, lower=True, unit_diagonal=True
    )
    scores = einsum("ihd,jhd->hij", q, k)[:, None] * decay
    out = carried * einsum("ihd,hgdv->ihgv", q, state) + einsum("hgij,hgjv->ihgv", scores, corrections)
    added = einsum("jhd,hgjv->hgdv", k, decay[..., -1, :, None] * corrections)
    return carried[-1, ..., None] * state + added, out
