"""The jitted pieces of a forward pass. Outside `jax.jit`, equal blocks share one compiled program."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from infire_jax.kernels.repeatable import scaled
from infire_jax.layers.attention.uncached import Uncached
from infire_jax.layers.linear import Vocabulary
from infire_jax.layers.residual import Residual
from infire_jax.layers.rope import Rope, Rotation
from infire_jax.loading.stages import BY_SHARD
from infire_jax.models.decoder import Block


def on_mesh(mesh: Mesh, function: Callable[..., Array], module: nnx.Module, *whole: Any) -> Array:
    """`function(module, *whole)`, where each device sees its shard of the weights and all of the rest."""
    if mesh.size == 1:
        return function(module, *whole)
    specs = jax.tree.map(
        lambda variable: jax.P() if isinstance(variable, nnx.LoRAParam) else BY_SHARD,
        module,
        is_leaf=lambda node: isinstance(node, nnx.Variable),
    )
    in_specs = (specs, *[jax.P()] * len(whole))
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=jax.P(), check_vma=False)(
        module, *whole
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def embed(mesh: Mesh, gain: float, table: Vocabulary, ids: Int[Array, "*ids"]) -> Float[Array, "*ids hidden"]:
    """The embeddings of token ids. An id that is not in the vocabulary gives NaN."""
    rows = on_mesh(mesh, Vocabulary.embed, table, ids.ravel()).reshape(*ids.shape, -1)
    return jnp.where(((ids >= 0) & (ids < table.vocab.size))[..., None], scaled(rows, gain), jnp.nan)


@functools.partial(jax.jit, static_argnums=0)
def begin(
    ropes: tuple[Rope, ...], x: Float[Array, "*tokens hidden"], mask: Int[Array, "*tokens"]
) -> tuple[Float[Array, "*tokens hidden"], list[Rotation], Uncached]:
    """The inputs of the first block. Padding becomes zero, so that what it held reaches no other token."""
    places = Uncached.of(mask.reshape(-1, mask.shape[-1]).astype(jnp.int32))
    return (
        jnp.where(mask[..., None] != 0, x.astype(jnp.float32), 0),
        [rope.at(places.positions.ravel()) for rope in ropes],
        places,
    )


@functools.partial(jax.jit, static_argnums=0)
def run_block(mesh: Mesh, block: Block, x: Array, rotate: Rotation, places: Uncached) -> Array:
    """Run one block. A backward pass keeps only its input, and computes the rest again."""

    @jax.checkpoint
    def run(block: Any, x: Array, rotate: Rotation, places: Uncached) -> Array:
        return block(Residual(x.reshape(-1, x.shape[-1])), rotate, places)[0].total().reshape(x.shape)

    return on_mesh(mesh, run, block, x, rotate, places)


@functools.partial(jax.jit, static_argnums=0)
def run_norm(mesh: Mesh, norm: nnx.Module, x: Array) -> Array:
    return on_mesh(mesh, lambda norm, x: norm(x), norm, x)


@functools.partial(jax.jit, static_argnums=(0, 1))
def logits(
    mesh: Mesh, gain: float, head: Vocabulary, x: Float[Array, "*tokens hidden"]
) -> Float[Array, "*tokens vocab"]:
    return scaled(on_mesh(mesh, lambda head, x: head.vocab.gather(head.logits(x)), head, x), gain)
