"""The layers that hold matrices. They alone know that weights are compressed and cut over devices."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

import unweight
from infire_jax.layers.low_rank import LowRank
from infire_jax.layers.stored import Stored, StoredStack
from infire_sharding import Axis
from unweight.backend import Backend


class Frozen(nnx.Variable[Any]):
    """A resident matrix or stack. It is no `nnx.Param`, so that `nnx.grad` and optimizers pass it by."""


def rounded(x: Float[Array, "*shape"], weights: np.dtype) -> Float[Array, "*shape"]:
    """Round float32 activations, which happens only on their way into a BF16 matmul."""
    return x.astype(jnp.bfloat16) if weights == jnp.bfloat16 else x


def project(x: Float[Array, "tokens in"], weight: unweight.Packed) -> Float[Array, "tokens out"]:
    return unweight.matmul(rounded(x, weight.dtype), weight, jnp.float32)


def backend_of(layer: nnx.Module) -> Backend:
    """The back end that a layer's matrices were loaded for."""
    leaves = jax.tree.leaves(layer, is_leaf=lambda node: isinstance(node, unweight.Packed))
    return next(leaf.backend for leaf in leaves if isinstance(leaf, unweight.Packed))


class Deferred(NamedTuple):
    """A layer's output before its last sums, which are done in the form that the residual stream asks for."""

    result: Callable[[], Float[Array, "tokens out"]]
    terms: Callable[[], Float[Array, "parts rows out"]]  # as of `Linear.terms`


class Linear(nnx.Module):
    """One or more projections of the same input, as one matmul. `outputs` maps their names to their axes."""

    def __init__(self, outputs: Mapping[str, Axis], inputs: Axis, bias: bool = False) -> None:
        self.inputs, self.outputs = inputs, tuple(outputs.values())
        self.weight = Frozen(Stored(tuple(f"{name}.weight" for name in outputs), self.outputs, inputs))
        self.bias: nnx.Param[Any] | None = (
            nnx.Param(Stored(tuple(f"{name}.bias" for name in outputs), self.outputs)) if bias else None
        )
        self.updates: dict[int, LowRank] = nnx.data({})  # an adapter's, by the place of their output

    @property
    def dtype(self) -> np.dtype:
        return self.weight.get_value().dtype

    @property
    def input_dtype(self) -> np.dtype:
        """The dtype in which `x` may come with no change to the result. An adapter reads it unrounded."""
        return np.dtype(jnp.bfloat16 if self.dtype == jnp.bfloat16 and not self.updates else jnp.float32)

    def __call__(self, x: Float[Array, "tokens in"]) -> list[Float[Array, "tokens _"]]:
        return self._split(self._joined(x))

    def deferred(self, x: Float[Array, "tokens in"]) -> Deferred:
        return Deferred(lambda: self._joined(x), lambda: self.terms(x))

    def terms(self, x: Float[Array, "tokens in"]) -> Float[Array, "parts rows out"]:
        """Terms that add up to the outputs side by side, for a fused kernel to add.

        Rows beyond the tokens mean nothing. A sum over devices travels in bfloat16, at half the bytes.
        """
        if self.input_dtype != jnp.bfloat16 or self.bias is not None:
            return self._joined(x)[None]
        weight, x = self.weight.get_value(), rounded(self.inputs.mask(x, 0), self.dtype)
        if self.inputs.ways == 1:
            return weight.backend.partial_sums(x, weight)
        return self.inputs.sum(weight.backend.rounded_matmul(x, weight))[None]

    def local(self, x: Float[Array, "tokens in"]) -> Float[Array, "tokens out"]:
        """This device's part of the outputs side by side, without the bias."""
        x = self.inputs.mask(x, 0)
        y = project(x, self.weight.get_value())
        if not self.updates:
            return y
        parts = self._split(y)
        for place, update in self.updates.items():
            parts[place] += update(x, self.inputs, self.outputs[place])
        return jnp.concatenate(parts, axis=-1)

    def _joined(self, x: Float[Array, "tokens in"]) -> Float[Array, "tokens out"]:
        y = self.inputs.sum(self.local(x))
        return y if self.bias is None else y + self.bias.get_value().astype(jnp.float32)

    def _split(self, y: Float[Array, "tokens out"]) -> list[Float[Array, "tokens _"]]:
        return jnp.split(y, np.cumsum([axis.local for axis in self.outputs[:-1]], dtype=int), axis=-1)

    def exactly(self, x: Float[Array, "tokens in"]) -> Float[Array, "tokens out"]:
        """Multiply without rounding `x`, for a whole matrix without a bias."""
        return unweight.matmul(x, self.weight.get_value(), jnp.float32)


class Stacked(nnx.Module):
    """Equal matrices, each of which meets its own run of rows. Sums over devices are left to the caller."""

    def __init__(self, stored: StoredStack, rows_a_token: int) -> None:
        self.inputs, self.rows_a_token = stored.columns, rows_a_token
        self.weight = Frozen(stored)

    @property
    def dtype(self) -> np.dtype:
        return self.weight.get_value().dtype

    def __call__(self, x: Float[Array, "rows in"], sizes: Int[Array, " members"]) -> Float[Array, "rows out"]:
        x = rounded(self.inputs.mask(x, 0), self.dtype)
        return unweight.grouped_matmul(x, self.weight.get_value(), sizes)


class Vocabulary(nnx.Module):
    """A row for each token: the embedding, the head, or both where they are tied."""

    def __init__(self, name: str, vocab: Axis, hidden: Axis) -> None:
        self.vocab = vocab
        self.weight = Frozen(Stored((f"{name}.weight",), (vocab,), hidden))

    def embed(self, ids: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        local = ids - self.vocab.shard() * self.vocab.local
        here = (local >= 0) & (local < self.vocab.local)
        weight = self.weight.get_value()
        # One device has the row and the others add zeros, so the sum is exact in the weights' own dtype.
        rows = unweight.lookup(weight, local).astype(weight.dtype if weight.backend.fused else jnp.float32)
        return self.vocab.sum(jnp.where(here[:, None], rows, 0)).astype(jnp.float32)

    def logits(self, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens local_vocab"]:
        return self.vocab.mask(project(x, self.weight.get_value()), -jnp.inf)
