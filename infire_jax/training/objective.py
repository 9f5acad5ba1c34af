"""The loss and its gradient, as functions of one vector that holds all of an adapter's factors.

The model is not jitted as a whole: each kind of block is compiled once, in a fraction of the time.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax  # type: ignore[import-untyped]
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from infire_jax.layers.linear import Vocabulary
from infire_jax.models.decoder import LogitScale
from infire_jax.research import Model, forward
from infire_jax.training.examples import Row
from infire_jax.training.packing import Pack, packs_of

HEAD_TOKENS = 128  # that have their logits in memory at once


class Objective:
    """The mean cross-entropy of the scored tokens. The vector has each `a` and `b`, sorted by name."""

    def __init__(self, model: Model) -> None:
        self._whole = jax.NamedSharding(model.origin.mesh, jax.P())
        self._leaves, self._tree = jax.tree.flatten(model)
        numbered = jax.tree.unflatten(self._tree, range(len(self._leaves))).updates()
        self._places = [
            each.get_value() for _, update in sorted(numbered.items()) for each in (update.a, update.b)
        ]
        self._shapes = [self._leaves[at].shape for at in self._places]
        self.start = _joined([self._leaves[at] for at in self._places])

    def model(self, vector: np.ndarray) -> Model:
        return self._with(self._factors(vector))

    def loss(self, vector: np.ndarray, rows: Sequence[Row]) -> float:
        model, packs = self._with(self._factors(vector)), list(packs_of(rows))
        total = sum(float(_summed(model, each)) for each in packs)
        return total / sum(len(each.scored) for each in packs)

    def loss_and_gradient(self, vector: np.ndarray, rows: Sequence[Row]) -> tuple[float, np.ndarray]:
        differentiated = jax.value_and_grad(lambda factors, pack: _summed(self._with(factors), pack))
        factors, total, gradient, tokens = self._factors(vector), 0.0, np.zeros_like(vector), 0
        for pack in packs_of(rows):
            loss, parts = differentiated(factors, pack)
            total, gradient, tokens = (
                total + float(loss),
                gradient + _joined(parts),
                tokens + len(pack.scored),
            )
        return total / tokens, gradient / np.float32(tokens)

    def _factors(self, vector: np.ndarray) -> list[Array]:
        pieces = np.split(vector, np.cumsum([rows * columns for rows, columns in self._shapes[:-1]]))
        matrices = [piece.reshape(shape) for piece, shape in zip(pieces, self._shapes, strict=True)]
        return jax.device_put(matrices, self._whole)

    def _with(self, factors: list[Array]) -> Model:
        given = dict(zip(self._places, factors, strict=True))
        return jax.tree.unflatten(self._tree, [given.get(at, leaf) for at, leaf in enumerate(self._leaves)])


def _joined(matrices: list[Array]) -> np.ndarray:
    return np.concatenate([each.ravel() for each in jax.device_get(matrices)])


def _summed(model: Model, pack: Pack) -> Any:
    # Only the tokens that are scored meet the head.
    head = functools.partial(
        _cross_entropy, model.origin.mesh, model.decoder.logit_scale, model.decoder.output
    )
    chunks = np.pad(pack.scored, (0, -len(pack.scored) % HEAD_TOKENS)).reshape(-1, HEAD_TOKENS)
    hidden = model.hidden_states(pack.ids, pack.mask)[-1]
    return sum(head(hidden, pack.ids, places) for places in chunks)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _cross_entropy(
    mesh: Mesh, scale: LogitScale, head: Vocabulary, hidden: Array, ids: Array, places: Int[Array, " tokens"]
) -> Float[Array, ""]:
    """The cross-entropy of the tokens at `places`, where 0 is padding."""

    @jax.checkpoint
    def losses(head: Vocabulary, before: Array) -> Array:
        logits = forward.logits(mesh, scale, head, before)
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids.ravel()[places])

    return jnp.where(places > 0, losses(head, hidden.reshape(ids.size, -1)[places - 1]), 0).sum()
